"""The translation unit of a C++ kernel: a generated `struct Problem`, and the main loop from a header."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments
from tensorkiln.backends.cuda.codegen.kernel import Candidate, KernelText, Tiles
from tensorkiln.backends.cuda.ir.counts import capacity
from tensorkiln.backends.cuda.ir.index import Expr
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_MAP = "const __grid_constant__ TensorMap"


@dataclass(frozen=True)
class Unit:
    """`resident` is how many blocks should fit on one SM, and `cluster` the thread block cluster's size.

    `following` are the members of `Problem::Next`, a second layer with the same parameters.
    """

    header: str
    dtype: DType
    constants: Mapping[str, int]
    members: Sequence[str]
    warps: int
    resident: int
    shared_bytes: int
    cluster: int = 1
    following: Sequence[str] = ()

    def candidate(self, arguments: Arguments, blocks: Expr, tactic: str, target: Target) -> Candidate:
        name, parameters = f"{self.header}_{self.dtype}", arguments.by_name
        signature = tuple(map(_type_of, parameters.values()))
        declarations = [f"{kind} {each}" for kind, each in zip(signature, parameters, strict=True)]
        values = ["&" * isinstance(value, Tiles) + each for each, value in parameters.items()]
        values += (f"*{pointer}" for pointer in arguments.counts)
        lines = [
            f'#include "{self.header}.cuh"',
            "struct Problem {",
            f"  typedef {'int' if self.dtype == 'int8' else 'float'} Sum;",
            f"  typedef {self.dtype} Operand;",
            *constant_members(self.constants),
            *(f"  {declaration.replace(_MAP, 'const TensorMap*')};" for declaration in declarations),
            *(f"  int {count};" for count in arguments.counts.values()),
            *self.members,
            *(["  struct Next;", "};", "struct Problem::Next : Problem {"] if self.following else []),
            *self.following,
            "};",
            f'extern "C" __global__ void __launch_bounds__({32 * self.warps}, {self.resident})',
            *[f"__cluster_dims__({self.cluster})"] * (self.cluster > 1),
            f"{name}({', '.join(declarations)}) {{",
            *["  wait_for_inputs();"] * bool(arguments.counts),
            f"  Problem step{{{', '.join(values)}}};",
            "  if (blockIdx.x < step.tiles()) run(step);" if arguments.counts else "  run(step);",
            "}\n",
        ]
        text = KernelText(
            name,
            "\n".join(lines),
            signature,
            self.warps,
            0,
            target.arch,
            "c++",
            self.shared_bytes,
            target.cuda_version,
        )
        return Candidate(text, tuple(parameters.values()), capacity(blocks), tactic)


def constant_members(constants: Mapping[str, int]) -> list[str]:
    return [f"  static constexpr int {key} = {int(value)};" for key, value in constants.items()]


def _type_of(argument: Stored | Tiles | Expr) -> str:
    return (
        f"{argument.dtype}*"
        if isinstance(argument, Stored)
        else _MAP
        if isinstance(argument, Tiles)
        else "int"
    )
