"""DLPack capsules, read and written through ctypes."""

from __future__ import annotations

import ctypes
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.engine.errors import InputError
from tensorkiln.engine.weights import Array

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_VERSIONED = b"dltensor_versioned"
_READ_ONLY, _IS_COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Described:
    """A capsule's tensor. Strides count elements, and are None when it is dense."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    read_only: bool


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if (
        name == _VERSIONED
        and (managed := _Versioned.from_address(_capsule_pointer(capsule, name))).major == 1
    ):
        return managed.tensor, managed.flags
    raise InputError(
        "The tensor's __dlpack__ gave a capsule that is used up, or is not of DLPack 0.x or 1.x.",
        hint="Pass a tensor of PyTorch, CuPy or JAX, or a NumPy array.",
    )


def describe(capsule: object) -> Described:
    """Reads a capsule without consuming it, so the tensor lives exactly as long as the capsule does."""
    tensor, flags = _open(capsule)
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of ")
    dtype = "bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    return Described(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        read_only=bool(flags & _READ_ONLY),
    )


def wrap(array: Array, versioned: bool, copied: bool) -> object:
    """NumPy's capsule for `array`. `copied` tells the consumer that nothing else uses the memory."""
    if not versioned or np.lib.NumpyVersion(np.__version__) < "2.1.0":
        return array.__dlpack__()
    capsule = array.__dlpack__(max_version=(1, 0))
    if copied:
        _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED)).flags |= _IS_COPIED
    return capsule


def export(owner: object, interface: dict[str, Any], device: int, versioned: bool, copied: bool) -> object:
    """A capsule for the device memory that `interface` describes, which keeps `owner` alive.

    NumPy makes the capsule, from an array that is never read, and only the device is then corrected. Its
    deleter is C code, which is safe in any thread and while the interpreter shuts down.
    """
    address = interface["data"][0] or 256  # NumPy takes no null pointer, even for an empty array
    described = {"version": 3, "shape": interface["shape"], "typestr": interface["typestr"]}
    holder = types.SimpleNamespace(owner=owner, __array_interface__=described | {"data": (address, False)})
    view = np.asarray(holder)
    capsule = wrap(view, versioned, copied)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    if not view.size:
        tensor.data = None
    return capsule
