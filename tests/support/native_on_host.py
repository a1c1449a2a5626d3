"""Runs a CUDA C++ kernel on the host, which checks every address, mask and epilogue with no GPU.

The `mma.sync` kernel runs whole, on emulated warps. Hopper's main loops give way to a plain one, and are
checked by the GPU tests.
"""

import contextlib
import ctypes
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tensorkiln.backends.cuda.compile import compiler
from tensorkiln.backends.cuda.compile.nvrtc import headers
from tensorkiln.engine.cuda_plan import Kernel
from tests.support import interpreter
from tests.support.fake_driver import FakeDriver

FOLDER, HEADER = Path(__file__).parent, Path(__file__).with_suffix(".h")


class TensorMap(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 16),)

    @classmethod
    def of(cls, number):
        return cls.from_buffer_copy(number.to_bytes(128, "little"))


def as_text(texts, progress):
    texts = list(texts)
    native = {
        text: Kernel(
            text.name,
            json.dumps([text.text, text.signature, 32 * text.warps, text.shared_bytes]).encode(),
            32 * text.warps,
            0,
        )
        for text in texts
        if text.language == "c++"
    }
    return interpreter.as_text([text for text in texts if text not in native], progress) | native


def main_loop(include):
    if "sm90_tma" in include or "sm90_flash" in include:
        return (FOLDER / "tma_on_host.h").read_text()
    if "depthwise" in include:
        return around(["bytes", "threads"], "patch.cuh", "depthwise.cuh")
    if "separable" in include:
        return around(["bytes", "warps"], "tiling.cuh", "patch.cuh", "separable.cuh")
    if "mma_sync" not in include:
        return (FOLDER / "plain_loop_on_host.h").read_text()
    return around(["warps"], "tiling.cuh", "mma_sync.cuh")


def around(parts, *names):
    """The real headers of those names, inside an emulation of the threads that run them."""
    real = "".join(headers()[name].decode() for name in names)
    real = re.sub(r"^#(include|pragma once).*", "", real, flags=re.MULTILINE)
    emulation = "".join((FOLDER / f"{part}_on_host.h").read_text() for part in parts)
    return emulation.replace("MAIN_LOOP\n", real.replace("void run(", "void run_thread("))


def load_kernel(image, name):
    text, signature, *block = json.loads(bytes(image).rstrip(b"\0"))
    if not text.startswith("#include"):
        return interpreter.load_kernel(image, name)
    include, problem = text.split("\n", 1)
    text = main_loop(include) + re.sub(r"asm(?: volatile)?\(.*?\);\n", "", problem, flags=re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "g++",
            "-std=c++20",
            "-O2" if "sm90_tma" in include else "-O1",
            "-w",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-include",
            HEADER,
            "-xc++",
            "-",
        ]
        subprocess.run([*command, "-o", f"{folder}/kernel.so"], input=text.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    function = getattr(library, name)
    function.argtypes = kinds = [
        ctypes.c_void_p if "*" in kind else TensorMap if "TensorMap" in kind else ctypes.c_int
        for kind in signature
    ]

    def launch(blocks, args):
        library.configure(blocks, *block)
        function(
            *(TensorMap.of(arg) if kind is TensorMap else arg for kind, arg in zip(kinds, args, strict=True))
        )

    return list(map(ctypes.sizeof, kinds)), launch


@contextlib.contextmanager
def native_on_host(target="sm_90"):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    with (
        mock.patch.object(compiler, "compile_kernels", as_text),
        FakeDriver(load_kernel, target=target) as driver,
    ):
        yield driver
