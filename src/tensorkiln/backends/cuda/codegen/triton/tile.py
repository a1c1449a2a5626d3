"""Writes the values of a step for a tile of positions at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cuda.codegen.operators import spelling
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source, triton_type
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Leaf,
    Lookup,
    Var,
    ceil_div,
    delinearize,
    expr,
    extent_of,
    recombine,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, literal, unproved, walk
from tensorkiln.backends.cuda.ir.steps import Store
from tensorkiln.backends.cuda.ir.storage import Stored, inside, lanes
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.encoding import encode


@dataclass(frozen=True)
class Side:
    """One side of a tile: `width` lanes, whose positions `flat` run through `axes` and may pass their end."""

    name: str
    axes: tuple[Var, ...]
    flat: Expr
    width: int

    @property
    def overhangs(self) -> bool:
        return extent_of(self.axes) % self.width != 0


def side(source: Source, name: str, axes: Sequence[Var], tile: Expr, width: int, dimension: int) -> Side:
    """Declares the lanes of tile number `tile`, along the rows (0) or the columns (1)."""
    text = f"{source.integer(tile * width)} + {_range(width, dimension)}"
    extent = extent_of(axes)
    lane = source.declare(name, expr(max(width, 2)) if extent == 1 else extent, text, lanes=True)
    return Side(name, tuple(axes), expr(lane), width)


def loop_side(source: Source, name: str, axes: Sequence[Var], step: Expr, width: int, dimension: int) -> Side:
    """As `side`, but what is the same in all lanes of one pass is worked out once, as a plain number."""
    lane = source.declare(name, expr(width), _range(width, dimension), lanes=True)
    return Side(name, tuple(axes), step * width + expr(lane), width)


def _range(width: int, dimension: int) -> str:
    return f"tl.arange(0, {width})" + ("[:, None]", "[None, :]")[dimension]


class Tile:
    """Nothing outside a tensor is ever touched: an index that is not proved to be inside gets a mask."""

    def __init__(
        self, source: Source, rows: Side, columns: Side, fixed: dict[Var, Expr] | None = None
    ) -> None:
        self._source = source
        self._sides = (rows, columns)
        self._places = {
            **(fixed or {}),
            **delinearize(rows.axes, rows.flat),
            **delinearize(columns.axes, columns.flat),
        }
        self._values: dict[Scalar, Code] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return self._sides[0].width, self._sides[1].width

    @property
    def lanes(self) -> frozenset[str]:
        return frozenset(side.name for side in self._sides)

    def provide(self, value: Scalar, code: Code) -> None:
        self._values[value] = code

    def value(self, root: Scalar) -> Code:
        order = walk(root)
        guarded = {value.args[0] for value in order if _is_guarded_load(value)}
        plain = {arg for value in order if not _is_guarded_load(value) for arg in value.args}
        masked = guarded - plain - {root}  # each is written as a part of the choice that guards it
        for value in order:
            if value not in self._values and value not in masked:
                self._values[value] = self._write(value)
        return self._values[root]

    def _code(self, value: Scalar) -> Code:
        return self._values.get(value) or self.value(value)

    def whole(self, value: Scalar, fill: Scalar) -> Code:
        """`value` in every lane of the tile, and `fill` in those that pass an end."""
        if value.op == "load" or (_is_guarded_load(value) and value.args[1] is fill):
            load, limits = (value, ()) if value.op == "load" else (value.args[0], value.index)
            return self._load(load, limits, self._code(fill), whole=True)
        code = self.value(value)
        if (mask := self._source.mask(self._edges(self.lanes))) is not None:
            code = self._source.assign("tl.where({}, {}, {})", mask, code, self._code(fill))
        return self._source.assign(
            f"tl.broadcast_to({{}}, {self.shape})", Code(code.text, code.varies | self.lanes)
        )

    def store(self, store: Store, atomic: str = "") -> None:
        source, target = self._source, store.target
        value = self._cast(self.value(store.value), store.value.dtype, target.dtype)
        if target.dtype == DType.BOOL:
            value = source.assign("{}.to(tl.uint8)", value)
        reach = self._reach(target, store.index, writes=True)
        if reach is not None:
            real = source.mask(self._edges({self._sides[1].name}))
            assert real is not None
            value = source.assign("tl.where({}, {}, {})", real, value, self._zero(target.dtype))
        address = self._address(target, store.index, whole=True)
        limits = self._limits((*store.limits, *inside(store.index, target.shape)))
        mask = source.mask([*self._edges(self.lanes, reach), *limits])
        if atomic:
            source.act(
                f'tl.atomic_{atomic}({address}, tl.broadcast_to({value}, {self.shape}), {mask}, "relaxed")'
            )
        else:
            source.act(f"tl.store({address}, {value}, {mask})")

    def _load(self, load: Scalar, limits: Index, fill: Code | None, *, whole: bool = False) -> Code:
        source, stored = self._source, load.stored
        address = self._address(stored, load.index, whole=whole)
        limits = self._limits((*limits, *inside(load.index, stored.room)))
        reach = None if whole else self._reach(stored, load.index, writes=False)
        mask = source.mask([*self._edges(address.varies, reach), *limits])
        if mask is None:
            code = source.assign("tl.load({})", address)
        else:
            if not mask.varies <= address.varies:
                address = self._address(stored, load.index, whole=True)
                mask = source.mask([*self._edges(self.lanes, reach), *limits])
                assert mask is not None
            code = source.assign("tl.load({}, {}, {})", address, mask, fill or self._zero(stored.dtype))
        return source.assign("{} != 0", code) if stored.dtype == DType.BOOL else code

    def _zero(self, dtype: DType) -> Code:
        """Triton makes no FP8 of a plain number."""
        return self._code(literal(0, dtype)) if dtype == DType.FLOAT8 else Code("0")

    def _address(self, stored: Stored, index: Index, *, whole: bool) -> Code:
        offset = self._placed(stored.offset(index))
        address = self._source.address(stored, offset)
        if whole and not self.lanes <= address.varies:
            zeros = self._source.assign(f"tl.full({self.shape}, 0, tl.int32){{}}", Code("", self.lanes))
            return self._source.address(stored, offset, zeros)
        return address

    def _reach(self, stored: Stored, index: Index, *, writes: bool) -> Expr | None:
        """How far the columns may run on into the padding, so that the last vector is a whole one."""
        columns = self._sides[1]
        if not stored.padded or len(columns.axes) != 1 or not columns.overhangs:
            return None
        axis, inner, width = columns.axes[0], stored.order[-1], lanes(stored.dtype)
        start = index[inner] - expr(axis)
        if not start.is_size or start % width != 0 or axis.extent % width == 0 or axis.extent == 1:
            return None
        if any(axis in at.leaves for place, at in enumerate(index) if place != inner):
            return None
        if writes and start + axis.extent != stored.shape[inner]:
            return None
        may_leave = unproved(inside(index[inner : inner + 1], stored.shape[inner : inner + 1]))
        return None if may_leave else ceil_div(axis.extent, width) * width

    def _edges(self, names: Iterable[str], reach: Expr | None = None) -> list[Expr]:
        rows, columns = self._sides
        ends = ((rows, extent_of(rows.axes)), (columns, reach or extent_of(columns.axes)))
        return [end - 1 - side.flat for side, end in ends if side.name in names and end % side.width != 0]

    def _limits(self, limits: Index) -> Index:
        return tuple(self._placed(limit) for limit in unproved(limits))

    def _placed(self, value: Expr) -> Expr:
        def place(leaf: Leaf) -> Expr | None:
            if isinstance(leaf, Lookup):
                self._source.bind(leaf, self._code(leaf.value))
            return self._places.get(leaf) if isinstance(leaf, Var) else None

        return recombine(value.replace(place))

    def _cast(self, code: Code, old: DType, new: DType) -> Code:
        if old == new:
            return code
        if new == DType.BOOL:
            return self._source.assign("{} != 0", code)
        if new == DType.FLOAT8:
            return self._source.assign("to_float8({})", code)
        if (old, new) == (DType.INT8, DType.FLOAT32) and code.varies & self.lanes:
            return self._source.assign("int8_to_float({})", code)
        return self._source.assign(f"{{}}.to({triton_type(new)})", code)

    def _write(self, value: Scalar) -> Code:
        source = self._source
        if _is_guarded_load(value):
            return self._load(value.args[0], value.index, self._code(value.args[1]))
        args = [self._code(arg) for arg in value.args]
        match value.op:
            case "literal" if value.dtype == DType.FLOAT8:
                byte = int(encode(value.dtype.convert(value.number)))
                return source.assign(f"tl.full([], {byte}, tl.uint8).to(tl.float8e4nv, bitcast=True)")
            case "literal" if value.dtype == DType.FLOAT64:
                bits = source.whole_number(np.float64(value.number).view(np.int64).item(), DType.INT64)
                return source.assign("{}.to(tl.float64, bitcast=True)", bits)
            case "literal" if value.dtype.is_float:
                return self._cast(source.real(value.number), DType.FLOAT32, value.dtype)
            case "literal":
                return source.whole_number(int(value.number), value.dtype)
            case "load":
                return self._load(value, (), None)
            case "position":
                code = source.integer(at := self._placed(value.index[0]))
                return code if at.number is None else source.assign("tl.full([], {}, tl.int32)", code)
            case "cast":
                return self._cast(args[0], value.args[0].dtype, value.dtype)
            case "bits":
                return source.assign(f"{{}}.to({triton_type(value.dtype)}, bitcast=True)", *args)
            case "flip":
                kind = "tl.int8" if value.dtype == DType.UINT8 else "tl.uint8"
                sign = source.assign(f"tl.full([], {-128 if value.dtype == 'uint8' else 128}, {kind})")
                return source.assign(
                    f"({{}} ^ {{}}).to({triton_type(value.dtype)}, bitcast=True)", *args, sign
                )
            case "dequantize":
                level = self._cast(args[0], value.args[0].dtype, DType.FLOAT32)
                zero, scale = source.real(float(value.detail.zero_point)), source.real(value.detail.scale)
                return source.assign("({} - {}) * {}", level, zero, scale)
            case "quantize" if value.dtype.is_float:
                return source.assign("to_float8({} * {})", *args, source.real(1 / value.detail.scale))
            case "quantize":
                zero = source.real(float(value.detail.zero_point))
                factor = source.real(1 / value.detail.scale)
                return source.assign("saturate(libdevice.rint({} * {}) + {})", *args, factor, zero)
            case "within":
                mask = source.mask(self._limits(value.index))
                return args[0] if mask is None else source.assign("tl.where({}, {}, {})", mask, *args)
            case "row":
                whole = self.whole(*value.args)
                return source.assign(f"combine_{value.detail}({{}}, 1)", whole, drop=self._sides[1].name)
            case "running":
                return source.assign(f"running_{value.detail}({{}})", self.whole(*value.args))
            case "max" | "min" if value.dtype.is_float and all(arg.op != "literal" for arg in value.args):
                return source.assign(
                    spelling(value.op, value.dtype).triton.format("keep_wide({})", "{}"), *args
                )
        return source.assign(spelling(value.op, value.args[-1].dtype).triton, *args)


def _is_guarded_load(value: Scalar) -> bool:
    """Whether the choice can be made by the load's own mask."""
    if value.op != "within" or value.dtype == DType.BOOL:
        return False
    return value.args[0].op == "load" and value.args[1].number is not None
