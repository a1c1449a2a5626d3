"""Row ordering: a GEMM takes its rows in the order in which they lie in memory, so that they form a matrix.

PyTorch's MultiheadAttention, for one, swaps the batch and the sequence. Any order of the rows is legal.
"""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.steps import Gemm, Program
from tensorkiln.backends.cuda.targets import Target


def order_rows(program: Program, target: Target) -> None:
    for step in program.steps:
        if type(step) is Gemm and step.sliding is None and (left := step.main.left).op == "load":
            offset = left.stored.offset(left.index)
            strides = {axis: offset.factor_of(axis) for axis in step.rows if axis.extent != 1}
            if all(stride.is_size and stride != 0 for stride in strides.values()):
                # Where n is usually 1, a stride of n × c ties with c, but has more dimensions.
                ordered = iter(sorted(strides, key=lambda a: (-strides[a].usual, -len(strides[a].leaves))))
                step.rows = tuple(next(ordered) if axis in strides else axis for axis in step.rows)
