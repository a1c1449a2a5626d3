"""Describes operands to Hopper's tensor memory accelerator (TMA), which copies whole tiles of a matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, InexpressibleError
from tensorkiln.backends.cuda.codegen.kernel import Tiles
from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Var,
    bound,
    expr,
    exprs,
    lookups_in,
    maximum,
    never_negative,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar
from tensorkiln.backends.cuda.ir.storage import VECTOR_BYTES, Stored, inside, lanes


@dataclass(frozen=True)
class Matrix:
    """Rows of contiguous bytes, `pitch` bytes apart. The first is at `start`, in units of 16 bytes.

    `start` may vary with the batch in any way, as it does where several heads share their keys.
    """

    stored: Stored
    rows: Expr
    row_bytes: Expr
    pitch: Expr
    start: Expr
    last_start: Expr

    def tiles(self, rows: int, width: int) -> Tiles:
        """Tiles of so many rows of `width` bytes. Their coordinates are a byte, a row and a start."""
        sizes = (self.row_bytes, maximum(self.rows, 1), maximum(self.last_start + 1, 1))
        return Tiles(self.stored, sizes, (self.pitch, expr(VECTOR_BYTES)), (width, rows, 1))

    def permuted_tiles(self, rows: int, width: int, run: int) -> Tiles:
        """Tiles whose rows are in the order of `column_of<run>`. The last axis counts 4 × `run` rows."""
        if self.start != 0 or self.rows % (4 * run) != 0:
            raise InexpressibleError("the columns are not in whole groups")
        sizes = exprs((self.row_bytes, 2, 4, run // 2, self.rows // (4 * run)))
        strides = tuple(self.pitch * step for step in (1, run, 2, 4 * run))
        return Tiles(self.stored, sizes, strides, (width, 2, 4, run // 2, rows // (4 * run)))


def matrix_of(operand: Scalar, places: Mapping[Var, Expr], row: Var, element: Var) -> Matrix:
    """`places` gives the operand's axes in terms of `row`, `element` and the batch."""
    if operand.op != "load":
        raise InexpressibleError("an operand is computed")
    body, stored = Body(Arguments(), places), operand.stored
    offset, width = body.placed(stored.offset(operand.index)) - expr(element), lanes(stored.dtype)
    pitch = offset.factor_of(row) if row.extent != 1 else expr(width)
    start = offset - pitch * expr(row)
    if not start.leaves.isdisjoint((row, element)) or not pitch.is_size or not never_negative(pitch - 1):
        raise InexpressibleError("an operand is not a matrix of contiguous rows")
    if (
        body.limits(inside(operand.index, stored.room))
        or lookups_in([offset])
        or is_counted(offset, row.extent)
    ):
        raise InexpressibleError("an operand's place depends on the data")
    if pitch % width != 0 or start % width != 0 or (last := bound(start // width, upper=True)) is None:
        raise InexpressibleError("an operand is not in whole vectors")
    size = stored.dtype.itemsize
    return Matrix(stored, row.extent, element.extent * size, pitch * size, start // width, last)
