"""Writes the functions with which a main loop finds 16 bytes of an operand: its `Piece`."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, function
from tensorkiln.backends.cuda.codegen.cxx.operands import Operands
from tensorkiln.backends.cuda.codegen.cxx.vectors import Piece
from tensorkiln.backends.cuda.ir.index import Expr, Var, expr

_ALONG_K = ("chunk", "tap")


def piece_functions(arguments: Arguments, products: Sequence[Operands]) -> list[str]:
    """`left` and `right`, which compute an address from the start."""
    left = _statements(arguments, products, [each.left for each in products])
    return [
        function("Piece left(int batch, int m, int chunk, int lane)", left),
        right_function(arguments, products),
    ]


def right_function(arguments: Arguments, products: Sequence[Operands]) -> str:
    right = _statements(arguments, products, [each.right for each in products])
    return function("Piece right(int batch, int n, int chunk, int tap, int lane)", right)


def _statements(arguments: Arguments, products: Sequence[Operands], pieces: list[Piece]) -> list[str]:
    body = Body(arguments, {})
    found = [f"{body.address(each.stored, each.offset)}, bool({body.test(each.limits)})" for each in pieces]
    return _by_chunk(products, found)


def hoisted_piece_functions(arguments: Arguments, products: Sequence[Operands]) -> list[str]:
    """`left_row` and `right_row` compute what a row keeps along K, and `left` and `right` add the rest."""
    return [
        *_hoisted(arguments, products, [each.left for each in products], "left", "m"),
        *_hoisted(arguments, products, [each.right for each in products], "right", "n"),
    ]


def _hoisted(
    arguments: Arguments, products: Sequence[Operands], pieces: list[Piece], side: str, row: str
) -> list[str]:
    body, kind = Body(arguments, {}), f"{side.capitalize()}Row"
    kept: list[Expr] = []
    tests, found = [], []

    def keep(value: Expr) -> Expr:
        """The same value, with its terms that are fixed along K read from the row."""
        fixed = value.part(lambda atoms: not _moves(Expr({atoms: 1}))) - value.size_part()
        if fixed == 0:
            return value
        if fixed not in kept and -fixed not in kept:
            kept.append(fixed)
        sign = 1 if fixed in kept else -1
        return value - fixed + sign * expr(Var(f"at.kept[{kept.index(sign * fixed)}]", expr(2**31 - 1)))

    for number, piece in enumerate(pieces):
        tests.append(f"({body.test(limit for limit in piece.limits if not _moves(limit))}) << {number}")
        inside = body.test(keep(limit) for limit in piece.limits if _moves(limit))
        address = body.address(piece.stored, keep(piece.offset))
        found.append(f"{address}, bool(at.inside >> {number} & {inside})")
    values = ", ".join(f"opaque{body.integer(value)}" for value in kept)
    pitches = {_pitch(piece, row) for piece in pieces}
    return [
        f"  static constexpr int {side.upper()}_PITCH = {pitches.pop() if len(pitches) == 1 else 0};",
        f"  struct {kind} {{ int batch, {row}, lane, inside, kept[{max(len(kept), 1)}]; }};",
        function(
            f"{kind} {side}_row(int batch, int {row}, int lane)",
            [f"return {{batch, {row}, lane, {' | '.join(tests)}, {{{values}}}}};"],
        ),
        function(
            f"Piece {side}(const {kind}& at, int chunk, int tap)",
            [f"int batch = at.batch, {row} = at.{row}, lane = at.lane;", *_by_chunk(products, found)],
        ),
    ]


def _moves(value: Expr) -> bool:
    return any(isinstance(leaf, Var) and leaf.name in _ALONG_K for leaf in value.leaves)


def _pitch(piece: Piece, name: str) -> int:
    """The bytes from one row to the next, or 0 unless that is one constant."""
    row = next((leaf for leaf in piece.offset.leaves if isinstance(leaf, Var) and leaf.name == name), None)
    if row is None or row in (piece.offset - (step := piece.offset.factor_of(row)) * expr(row)).leaves:
        return 0
    return (step.number or 0) * piece.stored.dtype.itemsize


def _by_chunk(products: Sequence[Operands], pieces: list[str]) -> list[str]:
    """The chunks of a side GEMM are numbered on from those of the main one."""
    (*first, last), count = pieces, products[0].chunks
    return [
        *(f"if (chunk < {count}) return {{{each}}}; else chunk -= {count};" for each in first),
        f"return {{{last}}};",
    ]
