"""The fused epilogue of a C++ GEMM: what a thread does with the accumulators of a run of columns in a row."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, function
from tensorkiln.backends.cuda.codegen.cxx.operands import Rows, batch_places
from tensorkiln.backends.cuda.codegen.cxx.vectors import Access, as_vector
from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, delinearize, expr, extent_of
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, loads, unproved
from tensorkiln.backends.cuda.ir.steps import Attention, Depthwise, Gemm, Store
from tensorkiln.backends.cuda.ir.storage import inside, lanes, round_up
from tensorkiln.engine.dtypes import HALVES, DType

_VECTOR_TYPES = (DType.INT8, DType.FLOAT8, *HALVES, DType.FLOAT32)
_MOST_HELD_WORDS = 64


@dataclass(frozen=True)
class _Held:
    name: str
    access: Access
    by_row: bool


def _is_of_row(load: Scalar, columns: tuple[Var, ...]) -> bool:
    is_plain = load.dtype == DType.FLOAT32 and not load.operands and load.stored.recipe is None
    return is_plain and all(at.leaves.isdisjoint(columns) for at in load.index)


class Epilogue:
    """A run has `width` columns. A vector that is the same in every row is read once for them all.
    A value that is the same in every column, such as a token's scale, is fetched with its row's vectors.

    The run of the store `passed` also goes to the caller, and to memory only if it `keeps` that store.
    """

    def __init__(
        self,
        step: Gemm | Attention | Depthwise,
        rows: Rows,
        width: int,
        passed: Store | None = None,
        keeps: bool = True,
    ) -> None:
        self._step, self._rows, self.width = step, rows, width
        self._passed, self._keeps = passed, keeps
        self._count = extent_of(step.columns).usual
        filled = (lanes(stored.dtype) for stored in step.writes() if stored.dtype.is_float)  # with zeros
        self._run = Var("run", expr(round_up(self._count, max(width, 8, *filled)) // width))
        self._element = Var("e", expr(width))
        self._column = expr(self._run) * width + expr(self._element)
        self._places = {**batch_places(step), **rows.places, **delinearize(step.columns, self._column)}
        self._held: dict[Scalar, _Held] = {}
        self._of_rows: dict[Scalar, str] = {}
        for load in loads(*step.values):
            access = self._vector(load.stored.dtype, load, inside(load.index, load.stored.room))
            has_room = self.words(by_row=True) + self.words(by_row=False) < _MOST_HELD_WORDS
            if access is not None and has_room:
                varies = {leaf for value in (access.offset, *access.limits) for leaf in value.leaves}
                self._held[load] = _Held(f"h{len(self._held)}", access, not varies.isdisjoint(rows.names))
            elif _is_of_row(load, step.columns):
                self._of_rows[load] = f"r{len(self._of_rows)}"

    @classmethod
    def widest(cls, step: Gemm | Attention, rows: Rows, tile_n: int) -> Epilogue:
        """The epilogue with the widest vector stores. With no vector store, runs have four columns.

        Runs of 16 are halved where more accesses are vectors then, as those of a 16-bit tensor may be.
        """
        width = min(max(lanes(stored.dtype) for stored in step.writes()), tile_n // 4)
        for size in (16, 8, 4, 2):
            if size <= width and any(map((epilogue := cls(step, rows, size))._stored_as_vector, step.stores)):
                if (
                    size == 16
                    and epilogue._scalars
                    and (half := cls(step, rows, 8))._scalars < epilogue._scalars
                ):
                    return half
                return epilogue
        return cls(step, rows, min(4, tile_n // 4))

    @property
    def _scalars(self) -> int:
        """The loads and stores that take an element at a time."""
        stores = sum(self._stored_as_vector(store) is None for store in self._step.stores)
        return stores + self._scalar_loads

    @property
    def _scalar_loads(self) -> int:
        return len(loads(*self._step.values)) - len(self._held) - len(self._of_rows)

    @property
    def has_constant_columns(self) -> bool:
        return all(load.stored.role == "constant" for load, held in self._held.items() if not held.by_row)

    @property
    def can_pass_on(self) -> bool:
        """Every thread must then finish its run, even past the last row."""
        is_vector = self._passed is not None and self._stored_as_vector(self._passed) is not None
        return is_vector and not self._scalar_loads

    @property
    def kept_bytes(self) -> int:
        """The size of `Kept`, which holds a run's columns in shared memory."""
        return round_up(max(4 * self.words(by_row=False), 1), 16) + 16

    def words(self, *, by_row: bool) -> int:
        """The registers that hold the vectors of one run."""
        sizes = (load.dtype.itemsize for load, held in self._held.items() if held.by_row == by_row)
        return sum(sizes) * self.width // 4 + by_row * len(self._of_rows)

    def _vector(self, dtype: DType, access: Scalar | Store, limits: Index) -> Access | None:
        if dtype not in _VECTOR_TYPES or self.width * dtype.itemsize < 4:
            return None
        stored = access.stored if isinstance(access, Scalar) else access.target
        return as_vector(Body(Arguments(), self._places), stored, access.index, limits, self._element)

    def _stored_as_vector(self, store: Store) -> Access | None:
        return self._vector(store.target.dtype, store, self._store_limits(store))

    def _fills(self, store: Store) -> bool:
        return store.target.shape != store.target.room and self._step.fills_padding(store)

    def _store_limits(self, store: Store) -> tuple[Expr, ...]:
        target = store.target
        end = target.room[target.order[-1]] if self._fills(store) else self._count
        return (*store.limits, *unproved(inside(store.index, target.shape)), end - 1 - self._column)

    def text(self, arguments: Arguments, columns: int) -> str:
        """The members of `struct Problem`, for tiles that cover `columns` columns in all."""
        body = Body(arguments, {})
        ends = [] if columns <= self._run.extent.usual * self.width else [f"(run < {self._run.extent})"]
        row = [f"int {name.name} = {body.integer(value)};" for name, value in self._rows.names.items()]
        wanted = " & ".join([body.test(unproved(self._rows.limits)), *ends])
        sums = "const Sum* sums, const Columns& c, const Fetched& f"
        sums += ", Vector<Operand, V>& passed" * (self._passed is not None)
        finish = [*row, f"bool wanted = {wanted};", *self._finish(arguments)]
        members = [
            *self._reader(arguments, [], " & ".join(ends) or "true", by_row=False),
            *self._reader(arguments, row, wanted, by_row=True),
            self._prefetcher(arguments, row, wanted),
            function(f"void finish(int batch, int m, int run, {sums})", finish),
        ]
        return "\n".join(members)

    def summing(self, name: str, arguments: Arguments, term: Scalar) -> str:
        """A member that takes what `finish` does, and adds `term` to a total for each column of the run."""
        body = Body(arguments, self._places, self._provided)
        row = [f"int {axis.name} = {body.integer(value)};" for axis, value in self._rows.names.items()]
        added = f"totals[e] += {body.test(unproved(self._rows.limits))} ? {body.value(term)} : 0.f;"
        taken = (
            "int batch, int m, int run, const Sum* sums, const Columns& c, const Fetched& f, float* totals"
        )
        return function(
            f"void {name}({taken})", [*row, "UNROLL for (int e = 0; e < V; ++e) {", *body.lines, added, "}"]
        )

    def _reader(self, arguments: Arguments, start: list[str], wanted: str, *, by_row: bool) -> list[str]:
        kind, header = ("Fetched", "fetch(int batch, int m") if by_row else ("Columns", "columns(int batch")
        body, members, lines = Body(arguments, {}), [], list(start)
        for load, held in self._held.items():
            if held.by_row == by_row:
                members.append(f"Vector<{load.dtype}, V> {held.name};")
                read = f"{'stream' if by_row else 'load'}({body.address(load.stored, held.access.offset)})"
                lines.append(f"to.{held.name}.clear();")
                lines.append(f"if ({body.test(held.access.limits)} & {wanted}) to.{held.name}.{read};")
        for load, name in self._of_rows.items() if by_row else ():
            own = Body(arguments, self._places)
            address = own.address(load.stored, own.placed(load.stored.offset(load.index)))
            test = own.test(own.limits(inside(load.index, load.stored.room)))
            members.append(f"float {name};")
            lines.append(f"to.{name} = {test} & {wanted} ? read({address}) : 0;")
        struct = f"  struct {kind} {{ {' '.join(members)} }};"
        return [struct, function(f"void {header}, int run, {kind}& to)", lines)]

    def _prefetcher(self, arguments: Arguments, start: list[str], wanted: str) -> str:
        body, lines = Body(arguments, {}), list(start)
        for load, held in self._held.items():
            if held.by_row:
                address = body.address(load.stored, held.access.offset)
                lines.append(f"if ({body.test(held.access.limits)} & {wanted}) prefetch_to_l2({address});")
        return function("void prefetch(int batch, int m, int run)", lines)

    def _provided(self, value: Scalar) -> str | None:
        if value.op in ("result", "side"):
            return "sums[e]" if value.op == "result" else "sums[V + e]"
        if value in self._of_rows:
            return f"f.{self._of_rows[value]}"
        widened = value.op == "cast" and (value.args[0].dtype, value.dtype) == (DType.INT8, DType.FLOAT32)
        if (held := self._held.get(value.args[0] if widened else value)) is None:
            return None
        return f"{'real_element' if widened else 'element'}({'f' if held.by_row else 'c'}.{held.name}, e)"

    def _finish(self, arguments: Arguments) -> list[str]:
        body = Body(arguments, self._places, self._provided)
        before, writes, after = [], [], []
        for number, store in enumerate(self._step.stores):
            access, value = self._stored_as_vector(store), store.value
            if access is not None:
                value = value.args[0] if value.op == "saturate" else cast(value, DType.FLOAT32)
            text = body.value(value)
            if self._fills(store) and store.target.dtype != DType.INT8:
                text = f"{body.test([self._count - 1 - self._column])} ? {text} : {value.dtype.cxx}(0)"
            if access is None:
                test = body.test(body.limits(self._store_limits(store)))
                address = body.address(store.target, body.placed(store.target.offset(store.index)))
                writes.append(f"if (wanted & {test}) write({address}, {text});")
            else:
                before.append(f"float out{number}[V];")
                writes.append(f"out{number}[e] = {text};")
                after += [f"pack(passed, out{number});"] * (store is self._passed)
                if store is not self._passed or self._keeps:
                    address = body.address(store.target, access.offset)
                    wanted = f"wanted & {body.test(access.limits)}"
                    own = f"put({address}, out{number}, {wanted});"
                    after.append(f"passed.store({address}, {wanted});" if store is self._passed else own)
        if self._scalar_loads:
            before.insert(0, "if (!wanted) return;")  # scalar loads are not masked at the tile's edge
        return [
            *before,
            "UNROLL for (int e = 0; e < V; ++e) {",
            *(f"  {line}" for line in body.lines + writes),
            "}",
            *after,
        ]
