"""Vectorization: finds the loads and stores whose neighbouring elements can move in one instruction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, InexpressibleError
from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, expr, lookups_in
from tensorkiln.backends.cuda.ir.scalar import Scalar, unproved
from tensorkiln.backends.cuda.ir.storage import Stored, inside, lanes


@dataclass(frozen=True)
class Access:
    """Where a vector starts, and the limits that hold for all of it or for none."""

    offset: Expr
    limits: Index


@dataclass(frozen=True)
class Piece(Access):
    """Sixteen bytes of a GEMM's operand."""

    stored: Stored


def as_vector(
    body: Body, stored: Stored, index: Index, limits: Iterable[Expr], element: Var
) -> Access | None:
    """None unless the access is contiguous along `element`, and starts at an aligned address."""
    width = element.extent.usual
    offset = body.placed(stored.offset(index)) - expr(element)
    if element in offset.leaves or offset % min(width, lanes(stored.dtype)) != 0:
        return None
    shared = []
    for limit in body.limits(limits):
        slope = limit.factor_of(element)
        least = limit.substitute({element: expr(width - 1 if slope == -1 else 0)})
        if element in (limit - slope * expr(element)).leaves or (
            slope != 0 and (slope * slope != 1 or least % width != 0)
        ):
            return None
        shared.append(least)
    return None if lookups_in([offset, *shared]) else Access(offset, tuple(shared))


def piece(operand: Scalar, places: Mapping[Var, Expr], limits: Iterable[Expr], element: Var) -> Piece:
    if operand.op == "within" and operand.args[1].number == 0:
        operand, limits = operand.args[0], (*limits, *operand.index)
    if operand.op != "load":
        raise InexpressibleError("an operand is computed")
    body, stored = Body(Arguments(), places), operand.stored
    limits = (*limits, *unproved(inside(operand.index, stored.room)))
    if (access := as_vector(body, stored, operand.index, limits, element)) is None:
        raise InexpressibleError("an operand is not in whole vectors")
    return Piece(access.offset, access.limits, stored)
