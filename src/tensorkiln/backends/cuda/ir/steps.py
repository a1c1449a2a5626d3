"""The steps of the kernel IR. Each is one launch, which stores values at every position of its axes."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, TypeAlias

from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, expr, exprs, extent_of, highest
from tensorkiln.backends.cuda.ir.scalar import Scalar, literal, loads, node, position, result, rewrite, walk
from tensorkiln.backends.cuda.ir.storage import Stored, holders
from tensorkiln.engine.dtypes import DType

QK = node("qk", DType.FLOAT32)  # the result of attention's first GEMM, as `score` reads it
Argument: TypeAlias = Stored | Expr | bool | int | float


@dataclass(frozen=True)
class Store:
    """Writes `value` at `index`, wherever no limit is negative."""

    target: Stored
    index: Index
    value: Scalar
    limits: Index = ()

    @cached_property
    def places(self) -> tuple[Scalar, ...]:
        """Its index and its limits, as values."""
        return tuple(map(position, self.index + self.limits))


@dataclass(eq=False, kw_only=True)
class Step:
    takes_epilogue: ClassVar[bool] = True

    axes: tuple[Var, ...]
    stores: list[Store]
    layers: list[str] = field(default_factory=list)
    precision: DType = DType.FLOAT32
    macs: Expr = field(default_factory=lambda: expr(0))

    @property
    def size(self) -> Expr:
        return extent_of(self.axes)

    @property
    def label(self) -> str:
        """For messages."""
        return f"the layer {self.layers[0]!r}" if self.layers else "a conversion"

    @property
    def values(self) -> list[Scalar]:
        """What it stores."""
        return [store.value for store in self.stores]

    def operands(self) -> tuple[Scalar, ...]:
        """The values that the step's own loop reads."""
        return ()

    def loop(self) -> tuple[Var, ...]:
        """The axes of the step's own loop."""
        return ()

    def roots(self) -> list[Scalar]:
        """Every value that the step computes is one of these, or lies under one."""
        return [*self.operands(), *self.values, *(place for store in self.stores for place in store.places)]

    def loads(self) -> list[Scalar]:
        return loads(*self.roots())

    def places_by(self, stored: Stored) -> bool:
        """Whether that tensor's values say where it stores."""
        return any(each.stored is stored for store in self.stores for each in loads(*store.places))

    def reads(self) -> list[Stored]:
        """What it loads, and the tensors that hold its sizes where those depend on the data."""
        values = walk(*self.roots())
        loaded = [value.stored for value in values if value.op == "load"]
        return list(dict.fromkeys([*loaded, *holders(self.sizes(values))]))

    def sizes(self, values: list[Scalar]) -> list[Expr]:
        """The extents of the step, and the indices and shapes that `values` use."""
        tensors = {*(value.stored for value in values if value.op == "load"), *self.writes()}
        sizes = [axis.extent for axis in self.axes + self.loop()]
        sizes += [at for value in values for at in value.index]
        return sizes + [size for stored in tensors for size in stored.shape]

    def writes(self) -> list[Stored]:
        return list(dict.fromkeys(store.target for store in self.stores))

    def fills_padding(self, store: Store) -> bool:
        """Whether the kernel is sure to write zeros in the padding lanes of that store's target."""
        return False


def _runs_along(store: Store, axis: Var) -> bool:
    inner = store.target.order[-1]
    return store.index[inner].atom == axis and store.target.shape[inner] == axis.extent and not store.limits


def fits_a_row(length: Expr) -> bool:
    """Whether a block can hold so long a row. It takes room for the longest, so that must not be far off."""
    return 1 < highest(length) <= min(max(8 * length.usual, 1024), 8192)


@dataclass(eq=False, kw_only=True)
class Map(Step):
    """An elementwise step. With a `row`, its last axis, values may hold reductions along it.

    One that `overwrites` works in place, on some elements of a tensor that an earlier step has filled.
    With `atomic`, each store is a read-modify-write that combines its value with the old one by that op.
    """

    row: Var | None = None
    overwrites: bool = False
    atomic: str = ""

    def reads(self) -> list[Stored]:
        return super().reads() + (self.writes() if self.overwrites else [])

    def fills_padding(self, store: Store) -> bool:
        return bool(self.axes) and _runs_along(store, self.axes[-1])


@dataclass(eq=False, kw_only=True)
class Reduce(Step):
    """A reduction: the result is `body`, combined by `op` over the axes `window`."""

    window: tuple[Var, ...]
    body: Scalar
    op: str
    side: Scalar | None = None  # a second body for the same loop, whose result is the value "side"

    @property
    def bodies(self) -> dict[Scalar, Scalar]:
        """What is combined, by the value that stands for its result."""
        sides = {} if self.side is None else {node("side", self.side.dtype): self.side}
        return {result(self.body.dtype): self.body, **sides}

    def operands(self) -> tuple[Scalar, ...]:
        return tuple(self.bodies.values())

    def loop(self) -> tuple[Var, ...]:
        return self.window


@dataclass(eq=False, kw_only=True)
class Depthwise(Reduce):
    """A depthwise convolution. Its axes are an image, a line, a pixel and a channel, and its window the taps.

    `source` is the input at any `pixel` of the padded image. `weights` loads a tap from a copy of the weights
    in which the channels are padded, and in int8 each word holds four neighbouring taps of one channel.
    """

    pixel: tuple[Var, ...]
    source: Scalar
    weights: Scalar
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def batch(self) -> tuple[Var, ...]:
        return self.axes[:2]

    @property
    def columns(self) -> tuple[Var, ...]:
        return self.axes[3:]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(tap.extent.usual for tap in self.window)

    @property
    def pooled(self) -> Store | None:
        """The store of a value "pooled", which is a sum over the cell of lines and pixels in its `detail`."""
        return next((store for store in self.stores if store.value.op == "pooled"), None)

    @property
    def unrolled_sum(self) -> Scalar:
        taps = itertools.product(*map(range, self.taps))
        terms = (rewrite(self.body, dict(zip(self.window, exprs(tap), strict=True))) for tap in taps)
        return functools.reduce(Scalar.__add__, terms)

    def operands(self) -> tuple[Scalar, ...]:
        return (self.body, self.weights)

    def fills_padding(self, store: Store) -> bool:
        return _runs_along(store, self.axes[-1])


@dataclass(frozen=True)
class DotProduct:
    """The sum of `left × right` over the axes `depth`, which together make a GEMM's K."""

    depth: tuple[Var, ...]
    left: Scalar
    right: Scalar


@dataclass(frozen=True)
class Sliding:
    """The left operand of a convolution of stride 1: `source` at any `pixel` of the padded image.

    The image is the last two axes of the rows, and its taps are the first two of K. In a volume, each plane
    is an image, and the taps across planes count as channels.
    `shared` is how much padding each axis has at both of its ends.
    """

    pixel: tuple[Var, ...]
    source: Scalar
    dilations: tuple[int, ...]
    shared: tuple[int, ...]


@dataclass(eq=False, kw_only=True)
class Gemm(Step):
    """A GEMM on tensor cores: the left operand varies with `rows` (M), and the right with `columns` (N).

    The other axes are a batch, and the stores are the epilogue. Outside its limits, the left operand counts
    as `padding`, its zero point. A kernel that reads 0 there starts its accumulator at `start` × `padding`.

    A step that goes `backwards` may begin with its last rows, which its producer has just left in L2.
    """

    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    main: DotProduct
    side: DotProduct | None = None  # a second GEMM over the same tile, whose result is the value "side"
    start: DotProduct | None = None
    padding: int = 0
    sliding: Sliding | None = None
    backwards: bool = False

    @property
    def products(self) -> tuple[DotProduct, ...]:
        """The dot products that each have an accumulator."""
        return (self.main,) if self.side is None else (self.main, self.side)

    @property
    def is_linear_layer(self) -> bool:
        """Whether it is one product, of the left operand and all of a constant with a row for each column."""
        right, axes = self.main.right, self.columns + self.main.depth
        if self.side or self.start or self.sliding or len(self.columns) > 1 or right.op != "load":
            return False
        is_whole = (right.index, right.stored.shape) == (exprs(axes), exprs(axis.extent for axis in axes))
        return is_whole and right.stored.recipe is not None

    @property
    def accumulator(self) -> DType:
        return DType.FLOAT32 if self.main.left.dtype.is_float else DType.INT32

    @property
    def batch(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis not in self.rows + self.columns)

    def operands(self) -> tuple[Scalar, ...]:
        products = (each for each in (self.main, self.side, self.start) if each is not None)
        return tuple(operand for each in products for operand in (each.left, each.right))

    def loop(self) -> tuple[Var, ...]:
        return tuple(axis for each in self.products for axis in each.depth)

    def fills_padding(self, store: Store) -> bool:
        return len(self.columns) == 1 and _runs_along(store, self.columns[0])


@dataclass(eq=False, kw_only=True)
class Separable(Gemm):
    """A 1×1 convolution whose left operand is computed: it is what `depthwise` would have stored."""

    depthwise: Depthwise

    def reads(self) -> list[Stored]:
        return [*super().reads(), self.depthwise.weights.stored]


@dataclass(eq=False, kw_only=True)
class Chain(Step):
    """Back-to-back GEMMs over the same rows: the left operand of `second` is what `first` stores by `link`.

    The stores are those of both, less the link if nothing else reads it.
    """

    takes_epilogue: ClassVar[bool] = False

    first: Gemm
    second: Gemm
    link: Store

    def operands(self) -> tuple[Scalar, ...]:
        return (*self.first.operands(), self.link.value, self.second.main.right)

    def loop(self) -> tuple[Var, ...]:
        return (*self.first.loop(), *self.second.columns, *self.second.loop())

    def fills_padding(self, store: Store) -> bool:
        return (self.second if store in self.second.stores else self.first).fills_padding(store)


@dataclass(eq=False, kw_only=True)
class Attention(Step):
    """Fused attention: the sum over `key` of softmax(`score`) × `value`. The scores are never stored.

    The axes end with a row and a column. A row whose scores are all −∞ gives NaN, or with `empty_is_zero` 0.
    """

    key: Var
    qk: DotProduct
    score: Scalar
    value: Scalar
    empty_is_zero: bool

    @property
    def batch(self) -> tuple[Var, ...]:
        return self.axes[:-2]

    @property
    def rows(self) -> tuple[Var, ...]:
        return self.axes[-2:-1]

    @property
    def columns(self) -> tuple[Var, ...]:
        return self.axes[-1:]

    def operands(self) -> tuple[Scalar, ...]:
        return (self.qk.left, self.qk.right, self.score, self.value)

    def loop(self) -> tuple[Var, ...]:
        return (self.key, *self.qk.depth)


@dataclass(eq=False, kw_only=True)
class Procedure(Step):
    """A step whose stores only name its `outputs`, so that passes know no more than what it reads and writes.

    Outputs that are also in `updates` hold values of an earlier step, and are changed in place.
    """

    takes_epilogue: ClassVar[bool] = False

    outputs: tuple[Stored, ...]
    updates: tuple[Stored, ...] = ()
    stores: list[Store] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stores = [Store(out, exprs([0] * len(out.shape)), literal(0, out.dtype)) for out in self.outputs]


@dataclass(eq=False, kw_only=True)
class Routine(Procedure):
    """Each block calls `function` of the hand-written Triton source `library`. The one axis numbers blocks.

    A tensor argument is the address of its memory. Those in `outputs` are written, and the others only read.
    """

    library: str
    function: str
    arguments: tuple[Argument, ...]
    warps: int = 4
    is_random: bool = False  # its outputs differ from one call to the next, so it must stay in its loop

    def reads(self) -> list[Stored]:
        given = (each for each in self.arguments if isinstance(each, Stored) and each not in self.outputs)
        sizes = [self.size, *(each for each in self.arguments if isinstance(each, Expr))]
        return list(dict.fromkeys([*given, *self.updates, *holders(sizes)]))

    def writes(self) -> list[Stored]:
        return list(self.outputs)


@dataclass(eq=False)
class Program:
    """Steps in an order in which they can run, and the sizes that must not be negative for them to."""

    inputs: list[Stored] = field(default_factory=list)
    outputs: list[Stored] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    conditions: dict[Expr, str] = field(default_factory=dict)
    gemms: dict[str, tuple[DType, int]] = field(default_factory=dict)  # a layer's precision and usual MACs


def readers_and_writers(steps: Iterable[Step]) -> tuple[dict[Stored, list[Step]], dict[Stored, list[Step]]]:
    """The steps that read each buffer, and those that write it, in their order."""
    readers, writers = defaultdict(list), defaultdict(list)
    for step in steps:
        for stored in dict.fromkeys(step.reads()):
            readers[stored].append(step)
        for stored in step.writes():
            writers[stored].append(step)
    return readers, writers
