"""What the kernels for sm_90 share: the tiles of warpgroups, and the code generation for `wgmma.cuh`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.pieces import piece_functions
from tensorkiln.backends.cuda.ir.index import power_of_two
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, Tiled
from tensorkiln.engine.dtypes import DType

# By the operands' type: the end of the instruction's name, and its arguments that negate and transpose.
_INSTRUCTIONS = {
    DType.INT8: ("k32.s32.s8.s8", ""),
    DType.FLOAT8: ("k32.f32.e4m3.e4m3", ", 1, 1"),
    DType.FLOAT16: ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    DType.BFLOAT16: ("k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
}


@dataclass(frozen=True)
class Tiling:
    """`groups` warpgroups each multiply `slabs` × 64 rows by `n` columns, `width` bytes of K at once."""

    groups: int
    slabs: int
    n: int
    width: int
    halo: bool

    @property
    def m(self) -> int:
        return self.groups * self.slabs * 64

    def mma_cycles(self, depth: int) -> float:
        """For `depth` bytes of K. With a small N, the limit is shared memory and not the tensor cores."""
        return self.m / 64 * depth / 32 * max(self.n / 2, 16 + self.n / 4)


def tilings(problem: Problem, groups: Sequence[int], slabs: Sequence[int]) -> Iterator[Tiling]:
    narrowest = 16 if problem.stores_bytes or problem.columns > 8 else 8  # a thread stores whole words
    widest = max(power_of_two(problem.columns), narrowest)
    sizes = [n for n in (8, 16, 32, 64, 128, 256) if narrowest <= n <= widest]
    for group, slab, n, halo in itertools.product(groups, slabs, sizes, problem.depths):
        yield from (Tiling(group, slab, n, width, halo) for width in problem.widths(halo))


def for_warpgroups(step: Gemm, tiling: Tiling, split: int = 1) -> Tiled:
    tiled = Tiled(step, tiling, tiling.n, split)
    tiled.constants |= {"GROUPS": tiling.groups, "SLABS": tiling.slabs}
    tiled.members += [
        *piece_functions(tiled.arguments, tiled.operands),
        instruction(step.main.left.dtype, tiling.n),
    ]
    return tiled


def registers(groups: int, blocks: int = 1) -> tuple[int, int]:
    """Those of a producer thread that only starts TMA copies, and those of a thread of `groups` consumers."""
    pool = 512 // (blocks * (groups + 1)) // 8 * 8 * (groups + 1)
    consumer = min((pool - 32) // groups // 8 * 8, 232)
    return min(pool - consumer * groups, 56), consumer


def instruction(dtype: DType, n: int, *, from_registers: bool = False) -> str:
    """The left operand is in shared memory, or else in four registers, which are never transposed."""
    count, left = n // 2, [f'"r"(left[{i}])' for i in range(4)] if from_registers else ['"l"(left)']
    (shape, options), kind = _INSTRUCTIONS[dtype], "f" if dtype.is_float else "r"
    places, right = ", ".join(f"%{i}" for i in range(count)), count + len(left)
    sums = ", ".join(f'"+{kind}"(d[{i}])' for i in range(count))
    taken, first = "uint64 left", f"%{count}"
    if from_registers:
        taken, options = "const uint32* left", options.removesuffix(", 0")
        first = f"{{{', '.join(f'%{i}' for i in range(count, right))}}}"
    return f"""  static INLINE void multiply(Sum (&d)[{count}], {taken}, uint64 right, int add) {{
    asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{right + 1}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{n}{shape} "
                 "{{{places}}}, {first}, %{right}, add{options}; }}"
                 : {sums} : {", ".join(left)}, "l"(right), "r"(add));
  }}"""


def instruction_on_registers(dtype: DType, n: int) -> str:
    """An MMA whose left operand is in registers and whose right is transposed, and what packs the left."""
    count, kind = n // 2, "bf16" if dtype == DType.BFLOAT16 else "f16"
    places = ", ".join(f"%{i}" for i in range(count))
    left = ", ".join(f"%{count + i}" for i in range(4))
    sums = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""  static INLINE void accumulate(float (&d)[{count}], const uint32* left, uint64 right) {{
    asm volatile("{{ .reg .pred add; setp.eq.u32 add, 0, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} "
                 "{{{places}}}, {{{left}}}, %{count + 4}, add, 1, 1, 1; }}"
                 : {sums} : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
  }}
  static INLINE uint32 pair(float low, float high) {{
    uint32 word;
    asm("cvt.rn.{kind}x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
  }}"""
