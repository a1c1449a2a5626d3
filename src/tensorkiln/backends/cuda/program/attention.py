"""A step that makes two matrix products with a softmax between them, and never stores the scores."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.cuda.program.index import Var
from tensorkiln.backends.cuda.program.scalar import Scalar, node
from tensorkiln.backends.cuda.program.steps import Product, Step

LIKENESS = node("likeness", "float32")  # the first product, as `score` reads it


@dataclass(eq=False, kw_only=True)
class Attention(Step):
    """The result is the sum over `key` of softmax(`score`) × `value`. The axes end with a row and a column.

    A row whose scores are all −∞ gives NaN, or with `empty_is_zero` 0.
    """

    key: Var
    likeness: Product
    score: Scalar
    value: Scalar
    empty_is_zero: bool

    def operands(self) -> tuple[Scalar, ...]:
        return (self.likeness.left, self.likeness.right, self.score, self.value)

    def loop(self) -> tuple[Var, ...]:
        return (self.key, *self.likeness.depth)
