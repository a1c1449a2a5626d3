"""The engine's report, in the inspector's formats."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tensorkiln.compat.tensorrt.enums import LayerInformationFormat, ProfilingVerbosity
from tensorkiln.compat.tensorrt.generation import generation
from tensorkiln.compat.tensorrt.values import Scoped, item

if TYPE_CHECKING:
    from tensorkiln.compat.tensorrt.engine import ICudaEngine


class EngineInspector(Scoped):
    def __init__(self, engine: ICudaEngine) -> None:
        self.engine = engine
        self.execution_context: Any = None
        detailed = engine.profiling_verbosity is ProfilingVerbosity.DETAILED
        self._layers = [
            _details(layer) if detailed else layer["name"] for layer in engine.kiln.report["layers"]
        ]

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        layer = item(self._layers, layer_index)
        if format is LayerInformationFormat.JSON:
            return json.dumps(layer)
        return (
            layer if isinstance(layer, str) else ", ".join(f"{key}: {value}" for key, value in layer.items())
        )

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        ends = "I/O Tensors" if generation() >= 11 else "Bindings"
        if format is LayerInformationFormat.JSON:
            return json.dumps({"Layers": self._layers, ends: list(self.engine)}, indent=2)
        layers = [self.get_layer_information(index, format) for index in range(len(self._layers))]
        return "\n".join(["Layers:", *layers, "", f"{ends}:", *self.engine, ""])


def _details(layer: dict[str, Any]) -> dict[str, Any]:
    return {
        "Name": layer["name"],
        "LayerType": layer["op"],
        "Precision": layer["precision"].upper(),
        "Device": layer["device"],
        "Metadata": layer["reason"],
    }
