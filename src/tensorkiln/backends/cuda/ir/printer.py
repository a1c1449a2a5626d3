"""Prints the kernel IR as text, for `--dump` and for debugging. Nothing parses the text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tensorkiln.backends.cuda.ir.index import Expr, Var, lookups_in
from tensorkiln.backends.cuda.ir.loops import Loop, with_bodies
from tensorkiln.backends.cuda.ir.scalar import Scalar, walk
from tensorkiln.backends.cuda.ir.steps import (
    Attention,
    Chain,
    DotProduct,
    Gemm,
    Map,
    Program,
    Reduce,
    Routine,
    Step,
    Store,
)
from tensorkiln.backends.cuda.ir.storage import Stored

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LONGEST_INLINE = 60


def format_program(program: Program) -> str:
    """The buffers, the conditions on sizes, and the steps in order. Equal programs give equal text."""
    steps = (step for each in with_bodies(program) for step in each.steps)
    parts = (each for step in steps for each in ((step.first, step) if isinstance(step, Chain) else (step,)))
    used = (stored for step in parts for stored in step.reads() + step.writes())
    names = _buffer_names([*program.inputs, *used, *program.outputs])
    lines = ["buffers:", *(f"  {name}: {_buffer(stored)}" for stored, name in names.items())]
    if program.conditions:
        lines += ["", "requires:", *(f"  {size} >= 0  # {why}" for size, why in program.conditions.items())]
    for number, step in enumerate(program.steps):
        lines += ["", f"step {number}: {type(step).__name__}"]
        lines += [f"  {line}" for line in _StepPrinter(step, names).lines]
    return "\n".join(lines) + "\n"


def _buffer_names(buffers: Iterable[Stored]) -> dict[Stored, str]:
    """A buffer is named for its role, and numbered in the order of first use."""
    seen: Counter[str] = Counter()
    names = {}
    for stored in dict.fromkeys(buffers):
        names[stored] = f"{stored.role}{seen[stored.role]}"
        seen[stored.role] += 1
    return names


def _buffer(stored: Stored) -> str:
    parts = [f"{stored.dtype}{list(stored.shape)}"]
    if stored.order != tuple(sorted(stored.order)):
        parts.append(f"layout {stored.order}")
    if stored.room != stored.shape:
        parts.append(f"{'zero-padded' if stored.zero_padded else 'padded'} to {list(stored.room)}")
    return ", ".join(parts) + (f"  # {stored.name}" if stored.name else "")


def _axes(axes: Iterable[Var]) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes) or "none"


class _StepPrinter:
    """A value gets a line and a name if it is used twice, is long, or serves as an index."""

    def __init__(self, step: Step, buffers: Mapping[Stored, str]) -> None:
        self._buffers = buffers
        self._texts: dict[Scalar, str] = {}
        self._names: list[str] = []
        values = walk(*step.roots())
        self._uses = Counter([*step.roots(), *(operand for value in values for operand in value.operands)])
        self.lines = [
            f"layers: {', '.join(dict.fromkeys(step.layers)) or 'none'}",
            f"axes: {_axes(step.axes)}",
        ]
        for line in self._body(step):  # making a line first adds those of the values that it names
            self.lines.append(line)

    def _body(self, step: Step) -> Iterator[str]:
        if isinstance(step, Routine):
            arguments = (self._buffers[a] if isinstance(a, Stored) else str(a) for a in step.arguments)
            outputs = ", ".join(self._buffers[stored] for stored in step.outputs)
            yield f"{outputs} = {step.function}({', '.join(arguments)})"
            return
        if isinstance(step, Loop):
            limit = f" and < {self._buffers[step.limit]}" if step.limit else ""
            yield f"for {step.iteration.name} < {step.trips}{limit}:"
            ports = (port for port in step.ports if port in self._buffers)
            yield from (f"  {self._buffers[port]} is {self._buffers[step.outside(port)]}" for port in ports)
            for inner in step.body.steps:
                yield f"  {type(inner).__name__}"
                yield from (f"    {line}" for line in _StepPrinter(inner, self._buffers).lines)
            return
        if isinstance(step, Chain):
            yield from self._body(step.first)
            kept = "also" if step.link in step.stores else "only"
            yield f"{self._buffers[step.link.target]} is {kept} in registers"
            yield f"then, axes: {_axes(step.second.axes)}"
            yield from self._body(step.second)
            return
        yield from self._loop(step)
        assignment = f"atomic {step.atomic}=" if isinstance(step, Map) and step.atomic else "="
        for store in step.stores:
            yield self._store(store, assignment)

    def _loop(self, step: Step) -> Iterator[str]:
        if isinstance(step, Map) and step.row is not None:
            yield f"row reductions along: {step.row.name}"
        if isinstance(step, Map) and step.overwrites:
            yield "in place"
        if isinstance(step, Reduce):
            for name, body in step.bodies.items():
                yield f"{name.op} = {step.op} over ({_axes(step.window)}) of {self._value(body)}"
        if isinstance(step, Attention):
            yield f"qk = {self._dot(step.qk)}"
            yield f"score = {self._value(step.score)}"
            yield f"result = sum over ({_axes([step.key])}) of softmax(score) * {self._value(step.value)}"
        if isinstance(step, Gemm):
            groups = {"batch": step.batch, "M": step.rows, "N": step.columns}
            yield "; ".join(
                f"{key}: {', '.join(a.name for a in axes)}" for key, axes in groups.items() if axes
            )
            if step.sliding is not None:
                yield f"sliding window with dilations {step.sliding.dilations}"
            if step.side is not None:
                yield f"side = {self._dot(step.side)}"
            if step.start is not None:
                yield f"start = {step.padding} * {self._dot(step.start)}"
            yield f"result = {'start + ' * (step.start is not None)}{self._dot(step.main)}"

    def _dot(self, dot: DotProduct) -> str:
        return f"sum over ({_axes(dot.depth)}) of {self._value(dot.left)} * {self._value(dot.right)}"

    def _store(self, store: Store, assignment: str) -> str:
        value, index = self._value(store.value), ", ".join(map(self._index, store.index))
        guard = f" if {self._limits(store.limits)}" if store.limits else ""
        return f"{self._buffers[store.target]}[{index}] {assignment} {value}{guard}"

    def _limits(self, limits: Iterable[Expr]) -> str:
        return " and ".join(f"{self._index(limit)} >= 0" for limit in limits)

    def _index(self, at: Expr) -> str:
        text = str(at)
        for lookup in lookups_in([at]):
            self._value(lookup.value)
            text = text.replace(lookup.name, self._name(lookup.value))
        return text

    def _value(self, root: Scalar) -> str:
        for value in walk(root):
            if value not in self._texts:
                self._texts[value] = text = self._expression(value)
                is_leaf = not value.args and value.op != "load"
                if not is_leaf and (self._uses[value] > 1 or len(text) > _LONGEST_INLINE):
                    self._name(value)
        return self._texts[root]

    def _name(self, value: Scalar) -> str:
        if (text := self._texts[value]) not in self._names:
            self._texts[value] = name = f"v{len(self._names)}"
            self._names.append(name)
            self.lines.append(f"{name}: {value.dtype} = {text[1:-1] if value.op in _INFIX else text}")
        return self._texts[value]

    def _expression(self, value: Scalar) -> str:
        args = [self._texts[arg] for arg in value.args]
        match value.op:
            case "literal":
                return f"{value.number:.8g}" if value.dtype.is_float else str(value.number)
            case "load":
                return f"{self._buffers[value.stored]}[{', '.join(map(self._index, value.index))}]"
            case "position":
                return f"({self._index(value.index[0])})"
            case "within":
                return f"({args[0]} if {self._limits(value.index)} else {args[1]})"
            case "cast":
                return f"{value.dtype}({args[0]})"
            case "quantize" | "dequantize":
                params = value.detail
                return f"{value.op}({args[0]}, scale={params.scale:.8g}, zero_point={params.zero_point})"
            case "row":
                return f"row_{value.detail}({args[0]})"
            case op if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
        return f"{value.op}({', '.join(args)})" if args else value.op
