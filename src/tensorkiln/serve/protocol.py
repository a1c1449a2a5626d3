"""The bodies of the Open Inference Protocol over HTTP, with Triton's binary and classification extensions."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tensorkiln.engine.errors import InputError, ModelError, did_you_mean
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array

T = TypeVar("T")

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "object": "BYTES",
}

_ALIGNMENT = 8  # of the widest element
_LARGEST_SIZE = 2**31 - 1
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "V": {int, float},
    "O": {str},
}
_KINDS = {list: "a list", dict: "an object", str: "a string", int: "a whole number", bool: "true or false"}
_NESTING = "Nest the lists as the shape says, or send one flat list in row-major order."
_FORM = 'Send {"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}.'


@dataclass(frozen=True)
class Wanted:
    """An output that a request asks for. With `classes`, only that many of its highest scores."""

    name: str
    binary: bool
    classes: int = 0


@dataclass(frozen=True)
class Inference:
    id: str | None
    feeds: dict[str, Array]
    outputs: list[Wanted]


def describe(spec: TensorSpec) -> dict[str, Any]:
    """A tensor as the metadata lists it, with -1 for a dynamic size."""
    if spec.dtype not in DATATYPES:
        raise ModelError(
            f"Tensor {spec.name!r} is a {spec.dtype}, which the inference protocol cannot carry.",
            hint="Cut the graph at plain tensors, with --input or --output.",
        )
    shape = [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def joined(parts: Sequence[bytes], header_length: str | None) -> memoryview:
    """The body, placed so that its first binary tensor is aligned, and need not be copied again."""
    shift = -int(header_length) % _ALIGNMENT if header_length and _is_length(header_length) else 0
    return memoryview(b"".join([bytes(shift), *parts]))[shift:]


def _is_length(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


def read_request(
    body: bytes | memoryview,
    header_length: str | None,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> Inference:
    """The first `header_length` bytes are JSON, and binary tensors follow in the order of its inputs."""
    request, rest = _split_body(body, header_length)
    specs, feeds = {spec.name: spec for spec in inputs}, {}
    for entry in _field(request, "inputs", list, "The request"):
        name = _known_name(entry, "input", list(specs))
        if name in feeds:
            raise InputError(f"Input {name!r} is given twice.", hint="Give each input once.")
        feeds[name], used = _read_tensor(entry, specs[name], rest)
        rest = rest[used:]
    if missing := [name for name in specs if name not in feeds]:
        raise InputError(f"Input {missing[0]!r} was not given.", f"Send the inputs {list(specs)}.")
    if rest:
        raise InputError(
            f"The body has {len(rest)} bytes that belong to no input.",
            hint=f"Check each binary_data_size, and {HEADER_LENGTH}.",
        )
    identifier = None if request.get("id") is None else _field(request, "id", str, "The request")
    return Inference(identifier, feeds, _wanted(request, [spec.name for spec in outputs]))


def _split_body(body: bytes | memoryview, header_length: str | None) -> tuple[dict[str, Any], memoryview]:
    length = len(body)
    if header_length is not None and (
        not _is_length(header_length) or (length := int(header_length)) > len(body)
    ):
        raise InputError(
            f"{HEADER_LENGTH} is {header_length[:40]!r}, and the body has {len(body)} bytes.",
            hint="Set it to the length of the JSON at the start of the body.",
        )
    try:
        request = json.loads(bytes(body[:length]))
    except (ValueError, RecursionError) as error:
        hint = f"{_FORM} With binary tensors, set {HEADER_LENGTH}."
        raise InputError(f"The request is not JSON: {error}.", hint) from error
    return request, memoryview(body)[length:]


def _field(holder: object, key: str, kind: type[T], where: str, default: T | None = None) -> T:
    if not isinstance(holder, dict):
        raise InputError(f"{where} is not a JSON object.", _FORM)
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind) or type(value) is not kind:
        raise InputError(f"{where} needs {key!r} to be {_KINDS[kind]}.", _FORM)
    return value


def _known_name(entry: object, role: str, known: Sequence[str]) -> str:
    name = _field(entry, "name", str, f"Each {role}")
    if name not in known:
        raise InputError(f"The model has no {role} {name[:200]!r}.", did_you_mean(name[:200], known))
    return name


def _parameters(entry: object, where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(entry, "parameters", dict, where, {})
    if "shared_memory_region" in parameters:
        raise InputError(f"{where} names shared memory, which is not offered.", "Use binary data.")
    return parameters


def _read_tensor(entry: dict[str, Any], spec: TensorSpec, binary: memoryview) -> tuple[Array, int]:
    """The tensor, and how many of the binary bytes it took."""
    where, wanted = f"Input {spec.name!r}", DATATYPES[spec.dtype]
    if (datatype := _field(entry, "datatype", str, where)) != wanted:
        raise InputError(f"{where} is {datatype[:40]}, but the model takes {wanted}.", f"Send {wanted}.")
    shape = _field(entry, "shape", list, where)
    sizes = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(filter(None, shape)) > _LARGEST_SIZE:
        raise InputError(f"{where} has the shape {shape!s:.100}.", "Give the real size of each axis.")
    parameters, dtype, size = _parameters(entry, where), np.dtype(spec.dtype), 0
    if "binary_data_size" in parameters:
        size = _field(parameters, "binary_data_size", int, where)
        if not 0 <= size <= len(binary) or entry.get("data") is not None:
            raise InputError(
                f"{where} has a binary_data_size of {size}, and {len(binary)} bytes of the body are left.",
                hint=f"Send that many bytes after the JSON, set {HEADER_LENGTH}, and leave 'data' out.",
            )
        values = _from_bytes(binary[:size], dtype, where)
    else:
        values = _from_json(_field(entry, "data", list, where), shape, dtype, where)
    if values.size != math.prod(shape):
        raise InputError(
            f"{where} has {values.size} values, but its shape {shape} holds {math.prod(shape)}.",
            hint="Send every value, in row-major order.",
        )
    return values.reshape(shape), size


def _from_bytes(content: memoryview, dtype: np.dtype[Any], where: str) -> Array:
    if dtype.kind == "O":
        return _strings(content, where)
    if len(content) % dtype.itemsize:
        raise InputError(
            f"{where} has {len(content)} bytes, and each of its values takes {dtype.itemsize}.",
            hint="Check binary_data_size and the datatype.",
        )
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(content, np.uint8) != 0)
    return np.require(np.frombuffer(content, dtype), requirements="A")


def _strings(content: memoryview, where: str) -> Array:
    texts, start = [], 0
    try:
        while start < len(content):
            (length,) = struct.unpack_from("<I", content, start)
            texts.append(struct.unpack_from(f"{length}s", content, start + 4)[0].decode())
            start += 4 + length
    except (struct.error, UnicodeDecodeError) as error:
        raise InputError(
            f"{where} has a string at byte {start} that is cut short or is not UTF-8.",
            hint="Put each string's length ahead of it, in four little-endian bytes.",
        ) from error
    return np.array(texts, object)


def _from_json(data: list[Any], shape: list[int], dtype: np.dtype[Any], where: str) -> Array:
    """Flat or nested. Nothing is rounded to fit: 1.5 is no integer, and 300 no UINT8."""
    if data and all(type(item) is list for item in data):
        data = _flattened(data, shape, where)
    datatype = DATATYPES[dtype.name]
    if stray := set(map(type, data)) - _JSON_TYPES[dtype.kind]:
        value = next(value for value in data if type(value) in stray)
        raise InputError(f"{where} holds {value!r:.60}, which is not {datatype}.", f"Send {datatype} values.")
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype)
    except (OverflowError, FloatingPointError, TypeError) as error:
        raise InputError(f"{where} holds a value beyond {datatype}.", "Check how it was scaled.") from error


def _flattened(data: list[Any], shape: list[int], where: str) -> list[Any]:
    """Lists that are nested in another way than the shape are most often a transposed tensor."""
    items = [data]
    for axis, size in enumerate(shape):
        for item in items:
            if type(item) is not list or len(item) != size:
                found = f"a list of {len(item)}" if type(item) is list else "no list"
                raise InputError(
                    f"{where} has the shape {shape}, but its data has {found} along axis {axis}.", _NESTING
                )
        items = [value for item in items for value in item]
    if not shape or list in map(type, items):
        raise InputError(f"{where} has the shape {shape}, but its data is nested deeper.", _NESTING)
    return items


def _wanted(request: dict[str, Any], names: Sequence[str]) -> list[Wanted]:
    binary = _field(_parameters(request, "The request"), "binary_data_output", bool, "The request", False)
    wanted: dict[str, Wanted] = {}
    for entry in _field(request, "outputs", list, "The request", []):
        name = _known_name(entry, "output", names)
        where = f"Output {name!r}"
        parameters = _parameters(entry, where)
        if (classes := _field(parameters, "classification", int, where, 0)) < 0:
            raise InputError(f"{where} asks for {classes} classes.", "Ask for 1 or more.")
        wanted[name] = Wanted(name, _field(parameters, "binary_data", bool, where, binary), classes)
    return list(wanted.values()) or [Wanted(name, binary) for name in names]


def write_response(model: str, request: Inference, outputs: Mapping[str, Array]) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    entries, blocks = [], []
    for wanted in request.outputs:
        array = np.asarray(outputs[wanted.name])
        if wanted.classes:
            array = _highest(wanted, array)
        entry = {"name": wanted.name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if wanted.binary:
            blocks.append(_to_bytes(array))
            entries.append(entry | {"parameters": {"binary_data_size": len(blocks[-1])}})
        else:
            entries.append(entry | {"data": array.reshape(-1).tolist()})
    identity = {"model_name": model, "model_version": "1"} | (
        {} if request.id is None else {"id": request.id}
    )
    try:
        header = json.dumps(identity | {"outputs": entries}, allow_nan=False, separators=(",", ":")).encode()
    except ValueError as error:
        raise InputError(
            "An output holds NaN or an infinity, which JSON cannot carry.",
            hint="Check the inputs, or ask for binary outputs with the parameter binary_data_output.",
        ) from error
    return b"".join([header, *blocks]), len(header) if blocks else None


def _to_bytes(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    texts = (str(text).encode() for text in array.flat)
    return b"".join(struct.pack("<I", len(text)) + text for text in texts)


def _highest(wanted: Wanted, array: Array) -> Array:
    """For each row, strings of "score:index"."""
    if array.dtype.kind not in "iuf" or not array.size:
        raise InputError(f"Output {wanted.name!r} holds no scores.", "Ask for it without classification.")
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1).astype(np.float64)
    ranked = np.argsort(-rows, kind="stable")[:, : wanted.classes]
    texts = np.array(
        [[f"{row[i]:f}:{i}" for i in best] for row, best in zip(rows, ranked, strict=True)], object
    )
    return texts if array.ndim > 1 else texts[0]
