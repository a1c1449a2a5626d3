"""The user's own operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln.engine.errors import OptionError


@dataclass(frozen=True)
class UserOperator:
    function: Callable[..., Any]
    outputs: Callable[..., Any] | None
    kernel: object | None
    blocks: Callable[..., Any] | None


Registry: TypeAlias = dict[tuple[str | None, str], UserOperator]

_REGISTERED: Registry = {}


def register_operator(
    name: str,
    function: Callable[..., Any],
    *,
    domain: str | None = None,
    outputs: Callable[..., Any] | None = None,
    kernel: object | None = None,
    blocks: Callable[..., Any] | None = None,
) -> None:
    """Makes `function(*arrays, **attributes)` the meaning of the ONNX operator `name`.

    It returns an array, or a tuple with one for each output. An engine stores the operator's name and never
    its code, so a program that loads the engine registers it too. Without `domain`, the name matches in
    every domain. `outputs(*[(dtype, shape) of each input], **attributes)` gives a (dtype, shape) for each
    output; without it, the build finds those by running `function` on zeros.

    `kernel` is a `@triton.jit` function that does the same on the GPU, and `blocks(*shapes, **attributes)`
    the size of its grid; see docs/gpu-operators.md.
    """
    if not isinstance(name, str) or not name or not callable(function):
        raise OptionError(
            f"Cannot register {function!r} as the operator {name!r}.",
            hint="Pass the operator's type as the model spells it, and a function of NumPy arrays.",
        )
    _REGISTERED[domain, name] = UserOperator(function, outputs, kernel, blocks)


def registered() -> Registry:
    """The registry itself, by domain and name."""
    return _REGISTERED


def find_operator(domain: str, name: str) -> UserOperator | None:
    return _REGISTERED.get((domain, name)) or _REGISTERED.get((None, name))
