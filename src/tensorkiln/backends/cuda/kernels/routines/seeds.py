"""The seeds of random numbers."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc, name-defined"
# ruff: noqa: F821

import triton
import triton.language as tl


@triton.jit
def draw_seed(counter, seed, TIMED: tl.constexpr):
    """The counter lies among the engine's weights, and is the only one of them that a run changes."""
    drawn = tl.atomic_add(counter, 1, sem="relaxed")
    if TIMED:
        drawn += nanoseconds() << 16
    tl.store(seed, drawn)
