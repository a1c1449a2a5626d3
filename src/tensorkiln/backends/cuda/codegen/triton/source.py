"""The text of one Triton kernel, as it is being written.

Every name in it is made here, and every number has been through `int` or `float`: no text of a model can
reach it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate, KernelText, Parameters, is_inlined
from tensorkiln.backends.cuda.ir.counts import Count, capacity, is_counted
from tensorkiln.backends.cuda.ir.index import (
    Atom,
    Call,
    Dim,
    Expr,
    Index,
    Leaf,
    Monomial,
    Var,
    expr,
    minimum,
    never_negative,
    product,
    unflatten,
)
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_LOOP = "loop"
_MOST_SPARE_BLOCKS = 2048  # enough to fill a GPU. Each costs a nanosecond, even with nothing to do


@dataclass(frozen=True)
class Code:
    """A value in the kernel, and the lanes and loops along which it varies."""

    text: str
    varies: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.text


def _hoisted_first(code: Code) -> tuple[bool, list[str]]:
    return _LOOP in code.varies, sorted(code.varies)


def triton_type(dtype: DType) -> str:
    return {DType.BOOL: "tl.int1", DType.FLOAT8: "tl.float8e4nv"}.get(dtype, f"tl.{dtype}")


def as_function(kernel: KernelText) -> tuple[str, str]:
    """The name and the text of a function that does the work of one of the kernel's blocks.

    It takes the block's number and the number of blocks, and then the kernel's arguments.
    """
    name = f"{kernel.name}_{zlib.crc32(kernel.text.encode()):08x}"
    helpers, _, text = kernel.text.rpartition(f"def {kernel.name}(")
    text = text.replace("tl.program_id(0)", "program").replace("tl.num_programs(0)", "programs")
    text = re.sub(r"\n +(wait_for_inputs|start_next_kernel)\(\)", "", text)
    return name, f"{helpers}@triton.jit\ndef {name}(program, programs, {text}"


class Source:
    """A line that does not vary in the open loop is put ahead of it, and no line is written twice."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lines: list[str] = []
        self._loop: list[str] | None = None
        self._assigned: dict[str, Code] = {}
        self._leaves: dict[Leaf, Code] = {}
        self._parameters = Parameters()
        self._blocks = expr(1)
        self._counts: dict[Expr, Code] = {}
        self._must_wait = self._waited = False
        self._names = 0
        self._guard: tuple[int, str] | None = None  # a line, and the number of lines ahead of it

    def line(self, text: str) -> None:
        (self._lines if self._loop is None else self._loop).append(text)

    def assign(self, template: str, *parts: Code, drop: str = "") -> Code:
        """Names the value of `template`, with `parts` in its fields. It no longer varies along `drop`."""
        text = template.format(*parts)
        if text not in self._assigned:
            self._names += 1
            code = Code(f"v{self._names}", frozenset().union(*(part.varies for part in parts)) - {drop})
            in_loop = self._loop is not None and _LOOP in code.varies
            if self._must_wait and not in_loop and "tl.load" in text:
                self._wait()
            (self._loop if self._loop is not None and in_loop else self._lines).append(f"{code} = {text}")
            self._assigned[text] = code
        return self._assigned[text]

    def declare(self, name: str, extent: Expr, text: str, *, lanes: bool = False) -> Var:
        """A variable of the kernel's own: a number for each block, or with `lanes` a vector."""
        self._lines.append(f"{name} = {text}")
        variable = Var(name, extent)
        self.bind(variable, Code(name, frozenset([name] if lanes else [])))
        return variable

    def bind(self, leaf: Leaf, code: Code) -> None:
        self._leaves[leaf] = code

    def grid(self, *counts: Expr) -> Index:
        """Launches one block for each position in a grid of that shape, and returns the block's position."""
        self._blocks = product(counts)
        return unflatten(self._block(self._blocks), counts)

    def _block(self, count: Expr) -> Expr:
        """The block's number. Where `count` depends on the data, blocks take none, one or several numbers."""
        if not is_counted(count):
            return expr(self.declare("block", count, "tl.program_id(0)"))
        end = self.integer(count)
        guard = f"for block in range(tl.program_id(0), {end}, tl.num_programs(0)):"
        if never_negative(_MOST_SPARE_BLOCKS - capacity(count)):
            self._lines.append("block = tl.program_id(0)")
            guard = f"if block < {end}:"
        self._guard = len(self._lines), guard
        self.bind(Var("block", count), Code("block"))
        return expr(Var("block", count))

    @contextlib.contextmanager
    def loop(self, count: Expr) -> Iterator[Expr]:
        if count == 1:
            yield expr(0)
            return
        with self.open_loop(f"for step in range({self.integer(count)})", "step", count) as counter:
            yield counter

    @contextlib.contextmanager
    def open_loop(self, header: str, name: str, count: Expr) -> Iterator[Expr]:
        """Any loop. Its `header` or its first lines give the variable `name` a value below `count`."""
        counter = Var(name, count)
        self.bind(counter, Code(name, frozenset([_LOOP])))
        body: list[str] = []
        self._loop = body
        yield expr(counter)
        self._loop = None
        if self._must_wait:
            self._wait()
        self._lines += [f"{header}:", *(f"    {line}" for line in body)]
        self._assigned = {text: code for text, code in self._assigned.items() if _LOOP not in code.varies}

    def pointer(self, stored: Stored) -> Code:
        """From the first use of anything but a constant, the kernels before this one must have ended."""
        self._must_wait |= stored.role != "constant"
        return Code(self._parameters.pointer(stored))

    def act(self, text: str) -> None:
        """A line that writes memory."""
        self._wait()
        self.line(text)

    def start_next_kernel(self) -> None:
        """Without this, the next kernel starts once the inputs of this one are ready."""
        if self._target.early_start:
            self._lines.append("start_next_kernel()")

    def _wait(self) -> None:
        if self._target.early_start and not self._waited:
            self._lines.append("wait_for_inputs()")
        self._waited = True

    def integer(self, value: Expr) -> Code:
        return functools.reduce(functools.partial(self.assign, "{} + {}"), self.summands(value))

    def summands(self, value: Expr) -> list[Code]:
        """Parts that add up to `value`, each varying in one way. Those that vary in the loop come last."""
        size = value.size_part()
        groups: dict[frozenset[str], Code] = {}
        for atoms, factor in (value - size).terms:
            term = self._product(atoms, factor, lambda atom: not atom.is_size)
            known = groups.get(term.varies)
            groups[term.varies] = term if known is None else self.assign("{} + {}", known, term)
        parts = sorted(groups.values(), key=_hoisted_first)
        if size != 0 or not parts:
            parts.insert(sum(_LOOP not in part.varies for part in parts), self._size(size))
        return parts

    def real(self, number: float) -> Code:
        if not math.isfinite(number):
            return self.assign(f'tl.full([], float("{number}"), tl.float32)')
        if is_inlined(number):
            return self.assign(f"tl.full([], {number!r}, tl.float32)")
        return self.assign("{}.to(tl.float32, bitcast=True)", Code(self._parameters.float_bits(number)))

    def whole_number(self, number: int, dtype: DType) -> Code:
        """A negative int8 or int16 is an argument.

        Where such a constant fills a masked vector load, Triton spreads its sign over the rest of the word.
        """
        if number >= 0 or dtype not in (DType.INT8, DType.INT16):
            return self.assign(f"tl.full([], {number}, {triton_type(dtype)})")
        return self.assign(f"{{}}.to({triton_type(dtype)})", Code(self._parameters.integer(expr(number))))

    def address(self, stored: Stored, offset: Expr, *extra: Code) -> Code:
        parts = [*extra, *self.summands(offset)]
        fixed = [part for part in parts if _LOOP not in part.varies]
        address = self.pointer(stored)
        for group in (fixed, [part for part in parts if part not in fixed]):
            if group:
                address = self.assign("{} + (" + " + ".join("{}" for _ in group) + ")", address, *group)
        return address

    def mask(self, limits: Iterable[Expr]) -> Code | None:
        """True where no limit is negative.

        It is written with `<` and `>=` alone, and the positions on the left: only then does Triton see that
        a mask is the same across a vector.
        """
        tests = []
        for limit in dict.fromkeys(limits):
            size = limit.size_part()
            if limit.is_size:
                tests.append(self.assign("tl.full([], {}, tl.int32) >= 0", self._size(limit)))
            elif all(factor < 0 for _, factor in (limit - size).terms):
                tests.append(self.assign("{} < {}", self.integer(size - limit), self._size(size + 1)))
            else:
                tests.append(self.assign("{} >= {}", self.integer(limit - size), self._size(-size)))
        tests.sort(key=_hoisted_first)
        return functools.reduce(functools.partial(self.assign, "{} & {}"), tests) if tests else None

    def _size(self, size: Expr) -> Code:
        """The host works out sizes. A common factor stays in the text, for Triton to see the alignment."""
        if size.number is not None:
            return Code(str(size.number))
        if is_counted(size):
            return self._counts.get(size) or self._counts.setdefault(size, self._counted(size))
        common = min(factor & -factor for _, factor in size.terms)
        name = Code(self._parameters.integer(size // common))
        return name if common == 1 else self.assign(f"{{}} * {common}", name)

    def _counted(self, size: Expr) -> Code:
        return self._joined(" + ", [self._product(*term, is_counted) for term in size.terms])

    def _joined(self, operator: str, parts: list[Code]) -> Code:
        return parts[0] if len(parts) == 1 else self.assign(operator.join("{}" for _ in parts), *parts)

    def _product(self, atoms: Monomial, factor: int, on_gpu: Callable[[Expr], bool]) -> Code:
        """The kernel multiplies the atoms that are `on_gpu`, and the host the others."""
        size = Expr({tuple(atom for atom in atoms if not on_gpu(expr(atom))): factor})
        parts = [self._atom(atom) for atom in atoms if on_gpu(expr(atom))]
        return self._joined(" * ", parts + [self._size(size)] * (size != 1 or not parts))

    def _atom(self, atom: Atom) -> Code:
        if isinstance(atom, Count):
            return self.assign("tl.load({})", self.pointer(atom.holder))
        assert not isinstance(atom, Dim)
        if not isinstance(atom, Call):
            return self._leaves[atom]
        left, right = self.integer(atom.left), self.integer(atom.right)
        if atom.op in ("min", "max"):
            return self.assign(f"tl.{atom.op}imum({{}}, {{}})", left, right)
        if never_negative(atom.left):
            return self.assign(f"{{}} {atom.op} {{}}", left, right)
        quotient = self.assign("floor_divide({}, {})", left, right)
        return quotient if atom.op == "//" else self.assign("{} - {} * {}", left, quotient, right)

    def finish(self, name: str, tactic: str, warps: int, stages: int = 1) -> Candidate:
        parameters, lines, blocks = self._parameters.by_name, self._lines, self._blocks
        if self._guard is not None:
            start, guard = self._guard
            lines = [*lines[:start], guard, *(f"    {line}" for line in lines[start:])]
            blocks = minimum(capacity(blocks), _MOST_SPARE_BLOCKS)
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
        types = (
            f"*{each.dtype.triton}" if isinstance(each, Stored) else "i32" for each in parameters.values()
        )
        target = self._target
        kernel = KernelText(
            name,
            text,
            tuple(types),
            warps,
            stages,
            target.arch,
            cuda_version=target.cuda_version,
            ptx=target.ptx,
        )
        return Candidate(kernel, tuple(parameters.values()), blocks, tactic)
