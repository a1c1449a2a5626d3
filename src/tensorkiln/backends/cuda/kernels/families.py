"""Maps each kind of step to its kernel family, and generates the candidates for a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Expr
from tensorkiln.backends.cuda.ir.loops import Loop
from tensorkiln.backends.cuda.ir.steps import (
    Attention,
    Chain,
    Depthwise,
    Gemm,
    Map,
    Reduce,
    Routine,
    Separable,
    Step,
)
from tensorkiln.backends.cuda.kernels import elementwise, loop, reduction, routines
from tensorkiln.backends.cuda.kernels.attention import dispatch as attention
from tensorkiln.backends.cuda.kernels.depthwise import dispatch as depthwise
from tensorkiln.backends.cuda.kernels.depthwise import separable
from tensorkiln.backends.cuda.kernels.gemm import dispatch as gemm
from tensorkiln.backends.cuda.kernels.gemm import persistent_rnn, sm90_chain
from tensorkiln.backends.cuda.targets import Target

_FAMILIES = {
    Loop: persistent_rnn,
    Attention: attention,
    Gemm: gemm,
    Chain: sm90_chain,
    Map: elementwise,
    Reduce: reduction,
    Routine: routines,
    Depthwise: depthwise,
    Separable: separable,
}
_NOT_WORTH_TIMING = 2**19  # up to here, a step of data-dependent size costs about one launch


def candidates(step: Step, target: Target, dims: Mapping[str, int], named: str = "") -> Iterator[Candidate]:
    """Ways to run `step`, the best guess for `dims` first, or only the one `named`. Each suits every size."""
    family = _FAMILIES[type(step)]
    tactics = family.tactics(step, target, dims)
    if is_counted(step.size) and step.size.usual <= _NOT_WORTH_TIMING and step.macs == 0:
        tactics = tactics[:1]
    for tactic in tactics:
        if named not in ("", str(tactic)):
            continue
        candidate = family.write(step, tactic, target)
        if not is_counted(candidate.blocks, *(arg for arg in candidate.arguments if isinstance(arg, Expr))):
            yield candidate  # the host cannot pass a size that only the GPU knows
    if isinstance(step, Loop):
        yield from (
            each for each in loop.candidates(step, target, dims, candidates) if named in ("", each.tactic)
        )
