"""Walks protobuf's binary form without a schema, and without copying."""

from __future__ import annotations

from collections.abc import Iterator

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


class WireError(ValueError):
    """The bytes are not a whole protobuf message."""


def varint(data: memoryview, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = 0
    for shift, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << (7 * shift)
        if byte < 0x80:
            return number, position + shift + 1
    raise WireError("a number is cut off")


def varints(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        number, position = varint(data, position)
        yield number


def fields(data: memoryview, *, partial: bool = False) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, wire type and bytes. With `partial`, the last field may be cut short."""
    position = 0
    while position < len(data):
        key, start = varint(data, position)
        number, kind = key >> 3, key & 7
        if kind == VARINT:
            position = varint(data, start)[1]
        elif kind == BYTES:
            length, start = varint(data, start)
            position = start + length
        elif kind in (FIXED32, FIXED64):
            position = start + (4 if kind == FIXED32 else 8)
        if number == 0 or kind not in (VARINT, BYTES, FIXED32, FIXED64):
            raise WireError("a field has no valid type")
        if position > len(data) and not partial:
            raise WireError("it ends in the middle of a field")
        yield number, kind, data[start:position]
