"""The buffers of the kernel IR: tensors in device memory, with their layouts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.backends.cuda.ir.counts import capacity, counts_in
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Shape,
    ceil_div,
    expr,
    exprs,
    flatten,
    memoized,
    product,
)
from tensorkiln.engine.dtypes import ENCODED, DType
from tensorkiln.engine.weights import Array, TensorStore, Transform, TransformKind, Weight

Role: TypeAlias = Literal["input", "output", "constant", "scratch"]
VECTOR_BYTES = 16
MOST_ELEMENTS = 2**31 - 2**20  # kernels count in 32 bits, and a tile may reach past the end


def lanes(dtype: DType) -> int:
    """How many elements fit in the widest vector load or store."""
    return VECTOR_BYTES // dtype.itemsize


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True, eq=False)
class Recipe:
    """An array of the model, and the transforms that pack it into the layout that a kernel reads.

    The `rest` follow it along the first axis, after the transforms.
    """

    source: Array
    steps: tuple[Transform, ...] = ()
    tables: TensorStore = field(default_factory=TensorStore)  # those that the steps name
    rest: tuple[Recipe, ...] = ()

    def then(self, kind: TransformKind, *numbers: int, dtype: str = "") -> Recipe:
        """The runtimes only move the bits of a format that NumPy lacks, so a cast of one is done now."""
        if kind == "cast" and (dtype in ENCODED or self.source.dtype.name in ENCODED):
            return self if dtype == self.source.dtype.name else Recipe(DType(dtype).convert(self.array))
        return Recipe(
            self.source, (*self.steps, Transform(kind, tuple(map(int, numbers)), dtype)), self.tables
        )

    @cached_property
    def array(self) -> Array:
        own = Weight("", self.steps).resolve({"": self.source, **self.tables})
        return np.concatenate([own, *(part.array for part in self.rest)]) if self.rest else own

    def keep_in(self, store: TensorStore) -> Weight:
        store.update(self.tables)
        rest = tuple(part.keep_in(store) for part in self.rest)
        return Weight(store.add(self.source).source, self.steps, rest)


@dataclass(eq=False)
class Stored:
    """A tensor in memory. `order` lists its axes from the outermost to the contiguous one.

    When `padded`, the contiguous axis is padded to whole vectors. The padding lanes hold anything, unless
    `zero_padded` says that a reader needs zeros there.
    """

    shape: Shape
    dtype: DType
    order: tuple[int, ...]
    role: Role = "scratch"
    padded: bool = False
    zero_padded: bool = False
    name: str = ""
    recipe: Recipe | None = None

    @property
    def room(self) -> Shape:
        """The shape with its padding."""
        room = list(self.shape)
        if self.padded:
            room[self.order[-1]] = ceil_div(room[self.order[-1]], lanes(self.dtype)) * lanes(self.dtype)
        return tuple(room)

    @property
    def needs_zeros(self) -> bool:
        return self.zero_padded and self.shape != self.room

    @property
    def nbytes(self) -> Expr:
        return capacity(product(self.room)) * self.dtype.itemsize

    def offset(self, index: Index) -> Expr:
        return _offset(index, self.room, self.order)


@memoized
def _offset(index: Index, room: Shape, order: tuple[int, ...]) -> Expr:
    return flatten((index[axis] for axis in order), (room[axis] for axis in order))


def dense(shape: Shape, dtype: DType, role: Role = "scratch", name: str = "") -> Stored:
    return Stored(shape, dtype, tuple(range(len(shape))), role, name=name)


def constant(source: Recipe | Array) -> Stored:
    recipe = source if isinstance(source, Recipe) else Recipe(np.asarray(source))
    shape = exprs(recipe.array.shape)
    return Stored(shape, DType(recipe.array.dtype.name), tuple(range(len(shape))), "constant", recipe=recipe)


def holders(sizes: Iterable[Expr]) -> list[Stored]:
    """The tensors that a kernel must read to know these sizes."""
    return [count.holder for count in counts_in(sizes)]


@memoized
def inside(index: Index, shape: Shape) -> tuple[Expr, ...]:
    """Values that are all at least 0 exactly when `index` lies in `shape`."""
    return tuple(
        limit for at, extent in zip(index, shape, strict=True) for limit in (at, expr(extent) - 1 - at)
    )
