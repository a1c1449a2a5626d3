"""Checks that an engine's parts agree with each other, before any of them is used.

Checksums catch accidents. These checks are for a file that was made wrong, on purpose or by a bug: no index,
size or name in it can then take the runtime outside what it allocated.
"""

from __future__ import annotations

import dataclasses
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tensorkiln.engine.cuda_plan import CpuSegment, CudaPlan, GpuSegment, Kernel, Pointer, Task, TensorMap
from tensorkiln.engine.dtypes import NIBBLES, PRECISIONS, STORED_DTYPES
from tensorkiln.engine.encoding import CODINGS
from tensorkiln.engine.schema import NOT_TENSORS, EngineData, TensorSpec
from tensorkiln.engine.sizes import Formula, Size
from tensorkiln.engine.weights import Array, Transform, Weight

T = TypeVar("T")

_OTHER_DTYPES = re.compile(r"object|complex(64|128)|bfloat16|float[468]_e\dm\d(fn|fnuz|fnu)?|u?int[24]")
_MAX_RANK = 32
_MAX_PADDED_ELEMENTS = 1 << 26  # or `_MAX_PADDING` times the stored tensor, whichever is more
_MAX_PADDING = 256
_MAX_PARTS = 16
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 1 << 20
_MAX_ARGUMENTS = 512
_MAX_FORMULA_DEPTH = 128
# An ELF header: where its two tables start, then the size and count of each one's entries.
_ELF = struct.Struct("<32xQQ6xHHHH")

# What is read from a report. A list of one item stands for any number of them, a tuple for a choice, and the
# key `str` for every key. None also stands for an entry that is absent.
_RANGES = ({str: [(float, int), (float, int)]}, None)
_TENSOR = {"name": str, "dtype": str, "shape": (list, None), "range": ({str: list}, None)}
_WEIGHTS = {"weight_type": (str, None)}
_REPORT = {
    "precision": str,
    "inputs": [_TENSOR],
    "outputs": [_TENSOR],
    "targets": [str],
    "tuned_on": {str: str},
    "cuda_versions": ({str: int}, None),
    "int8_mac_fraction": (float, int),
    "fp8_mac_fraction": (float, int, None),
    "memory": {str: int},
    "layers": [
        {"name": str, "op": str, "precision": str, "device": str, "macs": int, "reason": str} | _WEIGHTS
    ],
    "source": ({"notes": [str]}, None),
    "limits": ({"workspace": (int, None), "strict": bool, "cuda_version": (int, None)}, None),
    "calibration": ({"inputs": _RANGES, "ranges": _RANGES, "method": (str, None)}, None),
    "check": ({"plans": ({str: str}, None)}, None),
    "accuracy": (
        {"outputs": ([{"measure": str, "value": (float, int, None)}], None), "metric": (dict, None)},
        None,
    ),
    "preprocess": (dict, None),
    "head": (dict, None),
    "run_stretches": (bool, None),
}


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem[:300])


def check_engine(data: EngineData) -> None:
    """Raises `ValueError` at the first part that refers to something absent or out of bounds."""
    _require(data.precision in PRECISIONS, f"its precision is {data.precision!r}")
    _require(len({spec.name for spec in data.inputs}) == len(data.inputs), "two inputs have one name")
    for spec in (*data.inputs, *data.outputs):
        _check_spec(spec)
    for weight in set(_parts_of((data.graph, data.cpu, data.cuda), Weight)):
        _check_weight(weight, data.tensors)
    outputs = tuple(spec.name for spec in data.outputs)
    _require(data.cpu.outputs == outputs, "the CPU plan has other outputs than the engine")
    for plan in data.cuda:
        _require(plan.outputs == outputs, f"the plan for {plan.target} has other outputs than the engine")
        _check_plan(plan, {spec.name for spec in data.inputs})
    _require(_is_like(data.report, _REPORT), "its report lacks an entry, or has one of the wrong type")


def tensors_in_use(data: EngineData) -> dict[str, Array]:
    used = {
        name for weight in _parts_of((data.graph, data.cpu, data.cuda), Weight) for name in weight.tensors
    }
    return {name: data.tensors[name] for name in sorted(used)}


def _parts_of(value: Any, kind: type[T]) -> Iterator[T]:
    """Every instance of `kind` in a tree of dataclasses, tuples and dicts."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, kind):
            yield item
        if isinstance(item, tuple | list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif not isinstance(item, int | str) and dataclasses.is_dataclass(item):
            pending += vars(item).values()


def _is_like(value: Any, template: Any) -> bool:
    if isinstance(template, tuple):
        return any(_is_like(value, choice) for choice in template)
    if isinstance(template, list) and isinstance(value, list):
        items = template * len(value) if len(template) == 1 else template
        return len(items) == len(value) and all(map(_is_like, value, items))
    if isinstance(template, dict) and isinstance(value, dict):
        wanted = dict.fromkeys(value, template[str]) if str in template else template
        return all(_is_like(value.get(key), part) for key, part in wanted.items())
    return value is None if template is None else type(value) is template


def _check_spec(spec: TensorSpec) -> None:
    known = spec.dtype in STORED_DTYPES or spec.dtype in NOT_TENSORS or _OTHER_DTYPES.fullmatch(spec.dtype)
    _require(known, f"{spec.name!r} has the type {spec.dtype!r}")
    shape = spec.shape or ()
    sane = len(shape) <= _MAX_RANK and all(isinstance(size, str) or size >= 0 for size in shape)
    _require(sane, f"{spec.name!r} has the shape {shape}")
    if span := spec.range:
        ordered = all(0 <= a <= b <= c for a, b, c in zip(span.min, span.opt, span.max, strict=False))
        ranks = {len(shape), len(span.min), len(span.opt), len(span.max)}
        _require(ordered and len(ranks) == 1, f"{spec.name!r} has the range {span}")


def _check_weight(weight: Weight, tensors: Mapping[str, Array]) -> tuple[tuple[int, ...], str]:
    """Gives the shape and the type that its own steps leave."""
    for name in weight.tensors:
        _require(name in tensors, f"it lacks the tensor {name!r}")
    stored = tensors[weight.source]
    shape, dtype = stored.shape, stored.dtype.name
    for step in weight.steps:
        after = _shape_after(step, shape)
        fits = after is not None and len(after) <= _MAX_RANK and all(0 <= size < 2**40 for size in after)
        typed = {"cast": step.dtype in STORED_DTYPES, "toggle_sign": dtype in ("int8", "uint8")}
        bits, decoded = CODINGS.get(step.dtype, ("", ""))
        typed["decode"] = dtype == bits
        if step.kind in ("subtract", "multiply"):
            typed[step.kind] = dtype == "float32" and _covers(tensors.get(step.table), step.numbers, shape)
        if after is None or not fits or not typed.get(step.kind, True):
            raise ValueError(f"a weight of {dtype} {shape} cannot take the step {str(step)[:200]}")
        _require(
            math.prod(after) <= max(_MAX_PADDED_ELEMENTS, _MAX_PADDING * stored.size),
            f"a weight of shape {stored.shape} is padded to {after}",
        )
        toggled = "uint8" if dtype == "int8" else "int8"
        shape, dtype = (
            after,
            {"cast": step.dtype, "decode": decoded, "toggle_sign": toggled}.get(step.kind, dtype),
        )
    _require(len(weight.rest) <= _MAX_PARTS, f"a weight has {len(weight.rest)} further parts")
    for part in weight.rest:
        _require(not part.rest, "a part of a weight has parts")
        own, kind = _check_weight(part, tensors)
        _require(
            own and shape and (own[1:], kind) == (shape[1:], dtype),
            "the parts of a weight do not fit together",
        )
    return shape, dtype


def _covers(table: Array | None, block: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if table is None or len(block) != len(shape) or min(block, default=0) < 1:
        return False
    return table.shape == tuple(-(-length // size) for length, size in zip(shape, block, strict=True))


def _shape_after(step: Transform, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    numbers, rank = step.numbers, len(shape)
    if step.kind == "reshape":
        given = math.prod(size for size in numbers if size != -1)
        if numbers.count(-1) == 1 and given > 0:
            numbers = tuple(math.prod(shape) // given if size == -1 else size for size in numbers)
        return numbers if math.prod(numbers) == math.prod(shape) else None
    if step.kind == "decode" and step.dtype in NIBBLES:
        return (2 * math.prod(shape),)
    if step.kind in ("pad", "crop"):
        if len(numbers) != rank:
            return None
        cropped = tuple(map(min, numbers, shape))
        return cropped if step.kind == "crop" else numbers if cropped == shape else None
    if step.kind in ("transpose", "flip"):
        if len({axis % rank for axis in numbers if -rank <= axis < rank}) != len(numbers):
            return None
        if step.kind == "transpose":
            return tuple(shape[axis] for axis in numbers) if len(numbers) == rank else None
    return shape


def _check_plan(plan: CudaPlan, inputs: set[str]) -> None:
    for kernel in (*plan.kernels, *plan.vision):
        _check_kernel(kernel)
    made = set(inputs)
    for segment in plan.segments:
        if isinstance(segment, CpuSegment):
            reads, writes = set(segment.inputs), set(segment.outputs)
            _require(writes <= set(segment.plan.outputs), "a CPU segment's plan lacks one of its outputs")
        else:
            reads, writes = ({port.name for port in ports} for ports in (segment.inputs, segment.outputs))
            _check_segment(segment, plan.kernels)
        _require(reads <= made, f"a segment reads {sorted(reads - made)}, which nothing gives")
        made |= writes
    _require(made >= set(plan.outputs), f"no segment gives the outputs {sorted(set(plan.outputs) - made)}")


def _check_kernel(kernel: Kernel) -> None:
    """The driver is given machine code without its length, and trusts the tables inside it."""
    sized = 0 < kernel.threads <= _MAX_THREADS and 0 <= kernel.shared_bytes <= _MAX_SHARED_BYTES
    _require(
        sized,
        f"kernel {kernel.name!r} asks for {kernel.threads} threads and {kernel.shared_bytes} shared bytes",
    )
    _require(kernel.name.isascii() and kernel.name.isprintable(), f"a kernel is named {kernel.name!r}")
    if kernel.cubin.startswith(b"\x7fELF"):
        whole = len(kernel.cubin) >= _ELF.size
        if whole:
            programs, sections, program_size, program_count, section_size, section_count = _ELF.unpack_from(
                kernel.cubin
            )
            ends = programs + program_size * program_count, sections + section_size * section_count
            whole = max(ends) <= len(kernel.cubin)
        _require(whole, f"the machine code of kernel {kernel.name!r} is cut short")


def _check_segment(segment: GpuSegment, kernels: Sequence[Kernel]) -> None:
    ports = (*segment.inputs, *segment.outputs)
    for port in ports:
        sane = port.dtype in STORED_DTYPES and len(port.shape) <= _MAX_RANK
        _require(sane, f"{port.name!r} is {port.dtype!r} with {len(port.shape)} dimensions on the GPU")
    _check_found_sizes(segment)
    for index, part in enumerate(segment.scratch):
        _require(all(0 <= other < index for other in part.above), f"scratch {index} lies above {part.above}")
    buffers = len(ports) + len(segment.constants) + len(segment.scratch)
    for index, task in enumerate(segment.tasks):
        _check_task(task, index, len(kernels), buffers)
    if form := segment.quantized_input:
        fits = len(segment.inputs) == 1 and 0 <= form.index < len(segment.tasks) and form.levels.is_sane
        _require(fits, "a segment's quantized input does not fit it")
        _check_task(form.task, form.index, len(kernels), buffers)
    names = {size for port in segment.inputs for size in port.shape if isinstance(size, str)}
    for size in _sizes_in(segment):
        _check_size(size, names, _MAX_FORMULA_DEPTH)


def _check_found_sizes(segment: GpuSegment) -> None:
    counted = [port for port in segment.outputs if port.found]
    if counted or segment.late_conditions:
        _require(segment.outputs, "a segment has late conditions and no output")
        last = segment.outputs[-1]
        length = last.shape[0] if last.dtype == "int32" and len(last.shape) == 1 and not last.found else None
        _require(isinstance(length, int), f"{last.name!r} is no list of sizes")
        for port in counted:
            held = len(port.found) == len(port.shape) and isinstance(length, int) and max(port.found) < length
            _require(held, f"{port.name!r} finds its sizes at {port.found}")


def _check_task(task: Task, index: int, kernels: int, buffers: int) -> None:
    _require(kernels, "a plan has tasks but no kernels")
    _require(all(0 <= other < index for other in task.after), f"task {index} waits for {task.after}")
    for launch in task.launches:
        _require(0 <= launch.kernel < kernels, f"task {index} launches kernel {launch.kernel} of {kernels}")
        _require(len(launch.args) <= _MAX_ARGUMENTS, f"task {index} has {len(launch.args)} arguments")
        for pointer in _parts_of(launch.args, Pointer):
            _require(
                0 <= pointer.buffer < buffers, f"task {index} points to buffer {pointer.buffer} of {buffers}"
            )
        for tiles in _parts_of(launch.args, TensorMap):
            in_rank = 1 < len(tiles.box) == len(tiles.sizes) == len(tiles.strides) + 1 <= 5
            fits = in_rank and tiles.box[0] in (32, 64, 128) and all(0 < side <= 256 for side in tiles.box)
            _require(fits, f"task {index} has a malformed tensor map")


def _sizes_in(value: Any) -> Iterator[Size]:
    """The value of every field, at any depth, that is declared as a `Size` or a tuple of them."""
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        items = item if isinstance(item, tuple) else (item,)
        if re.search(r"\bSize\b", str(field.type)):
            yield from (size for size in items if size is not None)
        else:
            yield from (size for part in items if dataclasses.is_dataclass(part) for size in _sizes_in(part))


def _check_size(size: Size, names: set[str], depth: int) -> None:
    if isinstance(size, str):
        _require(size in names, f"a size depends on {size!r}, which is no dimension of an input")
    elif isinstance(size, Formula):
        binary = size.op in ("//", "%", "<=", "==")
        _require(
            depth and (len(size.args) == 2 if binary else size.args),
            f"a formula with {size.op!r} is malformed",
        )
        for arg in size.args:
            _check_size(arg, names, depth - 1)
