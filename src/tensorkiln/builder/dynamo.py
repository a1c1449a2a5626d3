"""The back end of `torch.compile(module, backend="tensorkiln", options={...})`.

The options are those of `build`.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tensorkiln.builder.pipeline import build
from tensorkiln.engine.errors import ModelError
from tensorkiln.engine.progress import KilnWarning

_MOST_ENGINES = 16

Runner = Callable[[Sequence[Any]], Sequence[Any]]


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[Any]]:
    """Builds an engine at the first call with each set of shapes, and again when the weights have changed."""
    runners: OrderedDict[Hashable, tuple[Runner, list[Any]]] = OrderedDict()
    placeholders = graph.graph.find_nodes(op="placeholder")
    is_weight = [_is_weight(node, given) for node, given in zip(placeholders, example_inputs, strict=True)]

    def run(*arguments: Any) -> Sequence[Any]:
        key = tuple(map(_identity, arguments, is_weight))
        if key not in runners:
            # Holding the weights keeps their addresses from being reused by others.
            weights = [given for given, fixed in zip(arguments, is_weight, strict=True) if fixed]
            runners[key] = _runner(graph, arguments, is_weight, options or {}), weights
            if len(runners) > _MOST_ENGINES:
                runners.popitem(last=False)
        return runners[key][0](arguments)

    return run


def _is_weight(placeholder: torch.fx.Node, given: Any) -> bool:
    """Dynamo passes a module's parameters and buffers as arguments, and marks them as static."""
    marked = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(given, torch.nn.Parameter) or (isinstance(given, torch.Tensor) and marked is not None)


def _identity(given: Any, is_weight: bool) -> Any:
    if not isinstance(given, torch.Tensor):
        return given
    if is_weight:
        return given.data_ptr(), 0 if given.is_inference() else given._version
    return tuple(given.shape), given.dtype, given.device


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """The graph with its weights and its sizes filled in."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Sequence[Any], fed: Sequence[int]) -> None:
        super().__init__()
        self.graph, self._arguments, self._fed = graph, list(arguments), fed
        for slot, given in enumerate(arguments):
            if isinstance(given, torch.Tensor) and slot not in fed:
                self.register_buffer(f"weight_{slot}", given.detach())

    def results(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        arguments = [getattr(self, f"weight_{slot}", given) for slot, given in enumerate(self._arguments)]
        for slot, tensor in zip(self._fed, tensors, strict=True):
            arguments[slot] = tensor
        results: Sequence[Any] = self.graph(*arguments)
        return results

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(result for result in self.results(tensors) if isinstance(result, torch.Tensor))


def _runner(
    graph: torch.fx.GraphModule,
    arguments: Sequence[Any],
    is_weight: Sequence[bool],
    options: Mapping[str, Any],
) -> Runner:
    fed = [
        slot
        for slot, given in enumerate(arguments)
        if isinstance(given, torch.Tensor) and not is_weight[slot]
    ]
    with torch.inference_mode(False), torch.no_grad():
        copies = [given.clone() if isinstance(given, torch.Tensor) else given for given in arguments]
        before = [given.clone() for given in copies if isinstance(given, torch.Tensor)]
        template = graph(*copies)
        after = [given for given in copies if isinstance(given, torch.Tensor)]
        edits = any(
            new._version or not torch.equal(new.nan_to_num(), old.nan_to_num())
            for new, old in zip(after, before, strict=True)
        )
        if not fed or not any(isinstance(result, torch.Tensor) for result in template):
            return lambda given: graph(*given)
        device = arguments[fed[0]].device
        try:
            if edits:
                raise ModelError(
                    "It changes its inputs or its buffers.", "Put the module in evaluation mode."
                )
            examples = tuple(copies[slot] for slot in fed)
            shapes = {
                f"input_{index}": tuple(tensor.shape) for index, tensor in enumerate(examples) if tensor.ndim
            }
            settings = {
                "device": str(device) if device.type == "cuda" else "cpu",
                "shapes": shapes,
                **options,
            }
            engine = build(_Bound(graph, copies, fed), example_inputs=examples, **settings)
        except ModelError as error:
            warnings.warn(f"A part of the module runs in PyTorch. {error}", KilnWarning, stacklevel=2)
            return lambda given: graph(*given)
    kinds = [
        (result.dtype, result.device) if isinstance(result, torch.Tensor) else result for result in template
    ]
    is_tensor = [isinstance(result, torch.Tensor) for result in template]
    on_gpu = engine.device != "cpu"

    def run(given: Sequence[Any]) -> Sequence[Any]:
        tensors = {f"input_{index}": given[slot].detach() for index, slot in enumerate(fed)}
        feeds = {
            spec.name: tensors[spec.name] if on_gpu else tensors[spec.name].cpu() for spec in engine.inputs
        }
        results = iter(engine.run(feeds).values())
        return [
            torch.from_dlpack(next(results)).to(dtype=kind[0], device=kind[1]) if tensor else kind
            for kind, tensor in zip(kinds, is_tensor, strict=True)
        ]

    return run
