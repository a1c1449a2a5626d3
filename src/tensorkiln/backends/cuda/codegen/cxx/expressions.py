"""Writes the IR's indices and values as C++ for one thread. No text of a model can reach the source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tensorkiln.backends.cuda.codegen.kernel import Parameters, is_inlined
from tensorkiln.backends.cuda.codegen.operators import spelling
from tensorkiln.backends.cuda.ir.counts import Count, is_counted
from tensorkiln.backends.cuda.ir.index import (
    Atom,
    Call,
    Expr,
    Index,
    Lookup,
    Var,
    expr,
    never_negative,
    recombine,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, unproved
from tensorkiln.backends.cuda.ir.storage import Stored, inside
from tensorkiln.engine.dtypes import ENCODED, DType


class InexpressibleError(Exception):
    """The step needs something that the C++ kernels lack, so it is left to Triton."""


class Arguments(Parameters):
    """The parameters of a C++ kernel, which are also the members of its `struct Problem`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[str, str] = {}  # from a pointer to the member that holds what it points at

    def size(self, size: Expr) -> str:
        """The host computes each size, unless it depends on the data."""
        if not is_counted(size):
            return str(size.number) if size.number is not None else self.integer(size)
        products = (" * ".join([str(factor), *map(self._factor, atoms)]) for atoms, factor in size.terms)
        return f"({' + '.join(products)})"

    def _factor(self, atom: Atom) -> str:
        if isinstance(atom, Count):
            return self.counts.setdefault(self.pointer(atom.holder), f"count{len(self.counts)}")
        if isinstance(atom, Call) and is_counted(expr(atom)):
            return _called(atom, self.size(atom.left), self.size(atom.right))
        return self.size(expr(atom))

    def real(self, number: float) -> str:
        return f"{float(number)!r}f" if is_inlined(number) else f"__int_as_float({self.float_bits(number)})"

    def getters(self, **sizes: Expr) -> list[str]:
        return [function(f"int {name}()", [f"return {self.size(size)};"]) for name, size in sizes.items()]


class Body:
    """The statements of one function. `places` gives the step's axes in terms of the function's variables.

    `provided` may supply the text of a value that the caller already holds.
    """

    def __init__(
        self,
        arguments: Arguments,
        places: Mapping[Var, Expr],
        provided: Callable[[Scalar], str | None] = lambda _: None,
    ) -> None:
        self.arguments = arguments
        self.lines: list[str] = []
        self._places, self._provided = places, provided
        self._values: dict[Scalar, str] = {}

    def placed(self, value: Expr) -> Expr:
        return recombine(value.substitute(self._places))

    def limits(self, limits: Iterable[Expr]) -> Index:
        return unproved(map(self.placed, limits))

    def integer(self, value: Expr) -> str:
        """Terms that vary together are summed first, so that the compiler can hoist them out of loops."""
        size = value.size_part()
        groups: dict[tuple[str, ...], list[str]] = {}
        for atoms, factor in (value - size).terms:
            scale = Expr({tuple(atom for atom in atoms if expr(atom).is_size): factor})
            parts = [self._atom(atom) for atom in atoms if not expr(atom).is_size]
            names = tuple(sorted({leaf.name for leaf in Expr({atoms: 1}).leaves if isinstance(leaf, Var)}))
            groups.setdefault(names, []).append(
                " * ".join(parts + [self.arguments.size(scale)] * (scale != 1))
            )
        sums = [f"({' + '.join(terms)})" for _, terms in sorted(groups.items(), reverse=True)]
        return f"({' + '.join(sums + [self.arguments.size(size)] * (size != 0 or not sums))})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Lookup):
            return self.value(atom.value)
        if not isinstance(atom, Call):
            return atom.name
        return _called(atom, self.integer(atom.left), self.integer(atom.right))

    def test(self, limits: Iterable[Expr]) -> str:
        """True where no limit is negative. Two ends of one range take a single comparison."""
        left = list(dict.fromkeys(limits))
        tests = []
        while left:
            low = left.pop(0)
            spans = (other for other in left if (low + other).is_size and never_negative(low + other + 1))
            if (high := next(spans, None)) is None:
                tests.append(f"({self.integer(low)} >= 0)")
            else:
                left.remove(high)
                tests.append(f"(uint32{self.integer(low)} < uint32({self.arguments.size(low + high + 1)}))")
        return " & ".join(tests) or "true"

    def address(self, stored: Stored, offset: Expr) -> str:
        return f"{self.arguments.pointer(stored)} + {self.integer(offset)}"

    def value(self, value: Scalar) -> str:
        if value not in self._values:
            text = self._provided(value) or self._write(value)
            self._values[value] = name = f"v{len(self._values)}"
            self.lines.append(f"{value.dtype.cxx} {name} = {text};")
        return self._values[value]

    def _write(self, value: Scalar) -> str:
        real = self.arguments.real
        if value.op == "bits" or value.dtype in (DType.FLOAT64, DType.UINT64):
            raise InexpressibleError(value.op)
        match value.op:
            case "literal":
                return real(value.number) if value.dtype.is_float else f"{int(value.number)}ll"
            case "position":
                return self.integer(self.placed(value.index[0]))
            case "load":
                test = self.test(self.limits(inside(value.index, value.stored.room)))
                offset = self.placed(value.stored.offset(value.index))
                return f"{test} ? read({self.address(value.stored, offset)}) : 0"
            case "cast" if value.args[0].op == "saturate" and value.dtype == DType.FLOAT32:
                return f"level({self.value(value.args[0].args[0])})"
            case "dequantize":
                level = self.value(cast(value.args[0], DType.FLOAT32))
                return f"({level} - {real(value.detail.zero_point)}) * {real(value.detail.scale)}"
        args = [self.value(arg) for arg in value.args]
        match value.op:
            case "cast" if value.dtype in ENCODED:
                return f"rounded<{value.dtype}>({args[0]})"
            case "cast":
                return f"widen(narrow({args[0]}))" if value.dtype == DType.FLOAT16 else args[0]
            case "within":
                return f"{self.test(self.limits(value.index))} ? {args[0]} : {args[1]}"
            case "flip":
                return f"{args[0]} ^ 128"
        if (template := spelling(value.op, value.args[-1].dtype).cxx) is None:
            raise InexpressibleError(value.op)
        return template.format(*args)


def _called(atom: Call, left: str, right: str) -> str:
    if atom.op in ("min", "max"):
        return f"{atom.op}({left}, {right})"
    if never_negative(atom.left):
        name, divisor = "quotient" if atom.op == "//" else "modulus", atom.right.number
        return f"{name}({left}, {right})" if divisor is None else f"{name}<{divisor}>({left})"
    whole = f"floor_divide({left}, {right})"
    return whole if atom.op == "//" else f"({left} - {whole} * {right})"


def function(header: str, lines: Iterable[str]) -> str:
    return "\n".join([f"  INLINE {header} const {{", *(f"    {line}" for line in lines), "  }"])
