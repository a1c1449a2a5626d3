"""Operand addressing for implicit GEMM: which pixel a row of M stands for, and where its K elements are."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.vectors import Piece, piece
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Var,
    ceil_div,
    delinearize,
    expr,
    extent_of,
    product,
    unflatten,
)
from tensorkiln.backends.cuda.ir.steps import Attention, Depthwise, DotProduct, Gemm
from tensorkiln.backends.cuda.ir.storage import lanes

_ANY = expr(2**31 - 1)
_ROW = expr(Var("m", _ANY))
_WIDEST_STRIP = 128
_STRIP = 64


@dataclass(frozen=True)
class Halo:
    """Images laid end to end as one run of pixels, so that each filter tap is a fixed distance away.

    A tile loads its pixels and their neighbours (the halo) once, and every tap reads that copy.

    A wide image is cut into `strips` of `width` outputs. The padding after one line or image is also
    that before the next. Rows that fall in it are computed, and not stored.
    """

    width: int
    shape: Index  # images, any planes, strips, lines, pixels of a line
    taps: int
    wide: int  # taps in a line of the window
    down: int  # the distance from one line of the window to the next
    across: int

    @property
    def reach(self) -> int:
        """The distance to the last tap."""
        return (self.taps // self.wide - 1) * self.down + (self.wide - 1) * self.across


def halo_of(step: Gemm) -> Halo | None:
    if (sliding := step.sliding) is None:
        return None
    *images, height, width = (axis.extent for axis in step.rows)
    (down, across), (tall, wide) = sliding.dilations, (tap.extent.usual for tap in step.main.depth[:2])
    extra = (wide - 1) * across
    if width.number is not None and width.number <= _WIDEST_STRIP:
        # Each tap lies after the one before, since the hardware has no negative distance between a pair.
        strip, pitch = width.number, max(width.number - sliding.shared[1], 1) + extra
    else:
        strip = math.ceil(width.usual / math.ceil(width.usual / _STRIP)) if width.number else _STRIP
        pitch = strip + extra
    lines = height + (tall - 1) * down - sliding.shared[0]
    shape = (*images, ceil_div(width, strip), lines, expr(pitch))
    return Halo(strip, shape, tall * wide, wide, down * pitch, across)


@dataclass(frozen=True)
class Rows:
    """`places` gives the step's row axes from `names`, whose values follow from the row `m`."""

    count: Expr
    names: dict[Var, Expr]
    places: dict[Var, Expr]
    limits: Index


def rows_of(step: Gemm | Attention, halo: Halo | None) -> Rows:
    if halo is None:
        row = Var("row", extent_of(step.rows))
        return Rows(row.extent, {row: _ROW}, delinearize(step.rows, expr(row)), (row.extent - 1 - _ROW,))
    *image, strip, y, x = unflatten(_ROW, halo.shape)
    names = dict(zip(step.rows, (*image, y, strip * halo.width + x), strict=True))
    limits = (halo.width - 1 - x, *(axis.extent - 1 - at for axis, at in names.items()))
    return Rows(product(halo.shape), names, {}, limits)


def batch_places(step: Gemm | Attention | Depthwise) -> dict[Var, Expr]:
    return delinearize(step.batch, expr(Var("batch", extent_of(step.batch))))


@dataclass(frozen=True)
class Operands:
    """Where a product's pieces are, by `batch`, the row `m` or the column `n`, `chunk`, `tap` and `lane`."""

    chunks: Expr
    left: Piece
    right: Piece


def operands_of(step: Gemm, own: DotProduct, halo: Halo | None, width: int, tile_n: int) -> Operands:
    """K is cut into chunks of `width` bytes."""
    element, count = Var("e", expr(lanes(own.left.dtype))), width // 16
    depth = own.depth if halo is None else own.depth[2:]
    chunks = ceil_div(extent_of(depth), count * element.extent)
    lane = expr(Var("lane", expr(max(count, 2))))
    k = (expr(Var("chunk", chunks)) * count + (lane if count > 1 else 0)) * element.extent + expr(element)
    places, ends = {**batch_places(step), **delinearize(depth, k)}, [extent_of(depth) - 1 - k]

    n = expr(Var("n", ceil_div(extent_of(step.columns), tile_n) * tile_n))
    right_places = {**places, **delinearize(step.columns, n)}
    right_ends = [*ends, extent_of(step.columns) - 1 - n]
    if halo is None:
        ends.append(extent_of(step.rows) - 1 - _ROW)
        left = piece(own.left, {**places, **delinearize(step.rows, _ROW)}, ends, element)
    else:
        assert step.sliding is not None
        row = list(rows_of(step, halo).names.values())
        source = places | dict(zip((*step.rows[:-2], *step.sliding.pixel), row, strict=True))
        left = piece(step.sliding.source, source, [*ends, step.rows[0].extent - 1 - row[0]], element)
        pair = expr(Var("tap", expr(math.ceil(halo.taps / 2))))
        tap = expr(Var("tap", expr(halo.taps))) if count > 1 else pair * 2 + lane
        right_places |= delinearize(own.depth[:2], tap)
        right_ends.append(halo.taps - 1 - tap)
    return Operands(chunks, left, piece(own.right, right_places, right_ends, element))
