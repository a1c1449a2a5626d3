"""Runs GPU engines with no GPU: the fake driver launches each kernel's text through Triton's interpreter.

The interpreter has no inline PTX and no libdevice, so `codegen/triton/device.py` has a plain form here.
"""

import contextlib
import ctypes
import json
import math
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction, interpreter

from tensorkiln.backends.cuda.compile import compiler
from tensorkiln.backends.cuda.kernels.attention import sm90_flash
from tensorkiln.backends.cuda.kernels.depthwise import patch
from tensorkiln.backends.cuda.kernels.gemm import dispatch, persistent_rnn, sm90_chain
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.dtypes import DType
from tests.support import vision_on_host
from tests.support.fake_driver import FakeDriver

TYPES = {
    name: getattr(tl, name) for name in ("float32", "float64", "int8", "int32", "int64", "uint32", "uint64")
}


def on_arrays(function, dtype=None):
    def call(*args):
        arrays = [arg.handle.data if isinstance(arg, tl.tensor) else arg for arg in args]
        result = np.asarray(function(*arrays)).astype(dtype or arrays[0].dtype)
        kind = TYPES[result.dtype.name]
        is_block = any(isinstance(arg, tl.tensor) and arg.type.is_block() for arg in args)
        whole = tl.block_type(kind, list(result.shape)) if is_block else kind
        return tl.tensor(interpreter.TensorHandle(result, kind), whole)

    return call


def softplus(x):
    return np.logaddexp(x.astype(np.float64), 0)


def wait_for_counter(counter, least):
    """Blocks run one after another, so a wait would never end."""
    assert tl.load(counter) >= least


SAME_NAME = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cos",
    "cosh",
    "expm1",
    "fmod",
    "log",
    "pow",
    "rint",
    "sin",
    "sinh",
    "tan",
    "tanh",
]
DEVICE = {
    "tl": tl,
    "core": tl.core,
    "quick_exp2": on_arrays(np.exp2),
    "quick_tanh": on_arrays(np.tanh),
    "running_add": on_arrays(lambda x: np.cumsum(x, 1)),
    "running_mul": on_arrays(lambda x: np.cumprod(x, 1)),
    "nanoseconds": lambda: tl.full([], time.monotonic_ns(), tl.int64),
    "libdevice": SimpleNamespace(
        **{name: on_arrays(getattr(np, name)) for name in SAME_NAME}, erf=on_arrays(np.vectorize(math.erf))
    ),
    "wait_for_inputs": lambda: None,
    "start_next_kernel": lambda: None,
    "wait_for_counter": wait_for_counter,
    "raise_counter": lambda counter: tl.atomic_add(counter, 1),
    "keep_wide": lambda x: x,
    "saturate": on_arrays(lambda x: np.clip(np.rint(np.nan_to_num(x)), -128, 127), "int8"),
    "to_float8": lambda x: x.to(tl.float8e4nv),
    "int8_to_float": on_arrays(lambda x: x, "float32"),
    "largest_int8": on_arrays(lambda a, b, c: np.maximum(np.maximum(a, b), c)),
    "floor_divide": on_arrays(np.floor_divide, "int32"),
    "sigmoid": on_arrays(lambda x: 1 / (1 + np.exp(-x))),
    "softplus": on_arrays(softplus),
    "mish": on_arrays(lambda x: x * np.tanh(softplus(x))),
    **{
        f"combine_{name}": on_arrays(lambda x, axis, join=join: join.reduce(x, axis, keepdims=True))
        for name, join in {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.items()
    },
}


def as_text(texts, progress):
    """Stands in for the compiler: the machine code is the text itself."""
    return {
        text: Kernel(text.name, json.dumps([text.text, text.signature]).encode(), 32 * text.warps, 0)
        for text in texts
    }


def argument(kind, value):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(
        interpreter.TensorHandle(np.array([value], "uint64" if "*" in kind else "int32"), dtype), dtype
    )


def whole_range(*ends):
    return range(*(int(end.handle.data.item()) if isinstance(end, tl.tensor) else end for end in ends))


def splat(self, kind, value, original=interpreter.InterpreterBuilder.create_splat):
    """The interpreter gives a comparison of scalars the type of its operands, and spreads it as numbers."""
    is_flag = value.data.dtype == bool
    return original(self, kind, interpreter.TensorHandle(value.data, tl.int1) if is_flag else value)


def dense_atomic(self, op, *args, original=interpreter.InterpreterBuilder.create_atomic_rmw):
    """The interpreter takes an atomic's operands for dense arrays, and so misreads a broadcast one."""
    dense = (interpreter.TensorHandle(np.array(arg.data, order="C"), arg.dtype) for arg in args[:3])
    return original(self, op, *dense, *args[3:])


FLOATS = {"fp8e4nv": DType.FLOAT8, "bf16": DType.BFLOAT16, "fp16": DType.FLOAT16, "fp32": DType.FLOAT32}


def convert_float(data, old, new, rounding):
    """The interpreter's own conversion does not round to nearest even, nor saturate."""
    values = np.ascontiguousarray(data).view(FLOATS[old.name]).astype(np.float32)
    return FLOATS[new.name].convert(values).view(f"uint{new.primitive_bitwidth}")


def dot(self, left, right, *args, original=interpreter.InterpreterBuilder.create_dot):
    """The interpreter multiplies the bits of BF16 as integers."""
    sides = (self.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in (left, right))
    return original(self, *sides, *args)


def fma(self, x, y, z):
    """The interpreter rounds the product too."""
    return interpreter.TensorHandle(
        (x.data.astype(float) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def load_kernel(image, name):
    text, signature = json.loads(bytes(image).rstrip(b"\0"))
    if not signature:
        return vision_on_host.load_kernel(text, name)
    names = {**DEVICE, "range": whole_range}
    exec(text.replace("@triton.jit", ""), names)
    function = names[name]

    def run(blocks, args):
        builder = interpreter.interpreter_builder
        scope = interpreter._patch_lang(function)
        try:
            values = [
                argument(kind, ctypes.c_int64(value).value)
                for kind, value in zip(signature, args, strict=False)
            ]
            builder.set_grid_dim(blocks, 1, 1)
            for block in range(blocks):
                builder.set_grid_idx(block, 0, 0)
                with np.errstate(all="ignore"):
                    function(*values)
        finally:
            scope.restore()

    return [8 if "*" in kind else 4 for kind in signature] + [8, 8], run


@contextlib.contextmanager
def interpreted_gpu(**settings):
    """Inside, `tk.build(..., device="cuda", tune=False)` gives an engine whose kernels are interpreted."""
    with (
        mock.patch.object(compiler, "compile_kernels", as_text),
        mock.patch.object(dispatch, "_native", lambda *_: []),
        mock.patch.object(sm90_flash, "tactics", lambda *_: []),
        mock.patch.object(sm90_chain, "tactics", lambda *_: []),
        mock.patch.object(persistent_rnn, "tactics", lambda *_: []),
        mock.patch.object(patch, "serves", lambda _: False),
        mock.patch.object(JITFunction, "__call__", lambda self, *args, **named: self.fn(*args, **named)),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", splat),
        mock.patch.object(interpreter.InterpreterBuilder, "create_atomic_rmw", dense_atomic),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", fma),
        mock.patch.object(interpreter, "_convert_float", convert_float),
        FakeDriver(load_kernel, **settings) as driver,
    ):
        yield driver
