"""Arithmetic on dimensions. A name is a symbol or a product such as "4*batch*height"."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tensorkiln.graph.query import Dim

OPAQUE = "__s"  # starts the names of sizes that are not a product of the inputs' sizes


def _factors(dim: int | str) -> tuple[int, Counter[str]]:
    if isinstance(dim, int):
        return dim, Counter()
    first, *rest = dim.split("*")
    return (int(first), Counter(rest)) if first.isdecimal() else (1, Counter([first, *rest]))


def _joined(number: int, symbols: Counter[str]) -> Dim:
    if number == 0 or not +symbols:
        return number
    if number < 0:
        return None
    return "*".join([*([str(number)] if number > 1 else []), *sorted(symbols.elements())])


def product(sizes: Iterable[Dim]) -> Dim:
    number, symbols = 1, Counter[str]()
    for size in sizes:
        if size is None:
            return None
        factor, more = _factors(size)
        number, symbols = number * factor, symbols + more
    return _joined(number, symbols)


def quotient(whole: Dim, part: Dim) -> Dim:
    """`whole / part` when that is exact for every value of the symbols, else None."""
    if whole is None or part is None or part == 0:
        return None
    (above, symbols), (below, removed) = _factors(whole), _factors(part)
    return _joined(above // below, symbols - removed) if above % below == 0 and removed <= symbols else None


def total(sizes: Iterable[Dim]) -> Dim:
    """The sum, when all terms are multiples of the same symbols, else None."""
    number, common = 0, None
    for size in sizes:
        if size is None:
            return None
        factor, symbols = _factors(size)
        if factor and common not in (None, symbols):
            return None
        number, common = number + factor, symbols if factor else common
    return _joined(number, common or Counter())


def rounding_up(side: Dim, window: int, stride: int, before: int, after: int) -> int:
    """The far padding with which a pool rounds its size up, but starts no window beyond the input."""
    most = max(after, min(after + stride - 1, window - 1))
    return max(after, most - (side + before + most - window) % stride) if isinstance(side, int) else most


def follows_inputs(dim: Dim) -> bool:
    """Whether the shapes of the model's inputs settle `dim`, by multiplication alone."""
    return isinstance(dim, int) or (dim is not None and OPAQUE not in dim)


def same_shape(left: Iterable[Dim] | None, right: Iterable[Dim] | None) -> bool:
    """Whether two shapes are certain to be equal."""
    if left is None or right is None:
        return False
    sizes = tuple(left)
    return None not in sizes and sizes == tuple(right)
