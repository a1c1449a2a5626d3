"""Refitting: the engine is built again from its source model, with new weights and the old ranges."""

from __future__ import annotations

import base64
import dataclasses
import math
import os
from typing import Any

import onnx_ir as ir

import tensorkiln as tk
from tensorkiln import frontends
from tensorkiln.compat.tensorrt.compose import Composition
from tensorkiln.compat.tensorrt.engine import ICudaEngine
from tensorkiln.compat.tensorrt.enums import TensorLocation, WeightsRole
from tensorkiln.compat.tensorrt.logger import ILogger, Logged, fails_with
from tensorkiln.compat.tensorrt.onnx_reader import OnnxReader
from tensorkiln.compat.tensorrt.values import Weights, weights_array
from tensorkiln.engine.dtypes import QUANTIZED_PRECISIONS
from tensorkiln.engine.errors import OptionError, did_you_mean
from tensorkiln.graph.query import constant
from tensorkiln.quantize.qdq.prequantized import is_quantized


def record(composition: Composition) -> dict[str, Any]:
    """What a refittable engine must keep."""
    return {"model": _encoded(composition.model), "weights": composition.weights, "roles": composition.roles}


def _encoded(model: ir.Model) -> str:
    return base64.b64encode(ir.to_proto(model).SerializeToString()).decode()


class Refitter(Logged):
    """No weight depends on another, so none is ever missing."""

    max_threads = 1
    weights_validation = True

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        super().__init__(logger)
        self._engine = engine
        stored = engine._notes.refit or {"weights": {}, "roles": []}
        self._weights: dict[str, str] = stored["weights"]
        self._roles = {(layer, WeightsRole[role]): name for layer, role, name in stored["roles"]}
        self._ranges = dict((engine.kiln.report.get("calibration") or {}).get("ranges") or {})
        self._source: ir.Model | None = None
        self._replaced: dict[str, Any] = {}  # the engine's own weights, where others are set

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return [layer for layer, _ in self._roles], [role for _, role in self._roles]

    def get_all_weights(self) -> list[str]:
        return list(self._weights)

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    def get_missing_weights(self) -> list[str]:
        return []

    @fails_with(None)
    def get_named_weights(self, weights_name: str) -> Weights:
        return Weights(constant(self._initializer(weights_name)))

    get_weights_prototype = get_named_weights

    @fails_with(False)
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        self._model()
        if (layer_name, role) not in self._roles:
            hint = did_you_mean(layer_name, dict.fromkeys(self.get_all()[0]))
            raise OptionError(f"Layer {layer_name!r} has no {role.name} weights that can be refitted.", hint)
        return self.set_named_weights(self._roles[layer_name, role], weights)

    @fails_with(False)
    def set_named_weights(self, name: str, weights: Any, location: object = None) -> bool:
        value, array = self._initializer(name), weights_array(weights)
        old = value.const_value
        assert old is not None
        if array.size != old.size:
            raise OptionError(
                f"The weights {name!r} have {old.size} values, not {array.size}.", "Keep their shape."
            )
        self._replaced.setdefault(name, old)
        value.const_value = ir.Tensor(
            array.astype(old.dtype.numpy()).reshape(old.shape.numpy()), name=value.name
        )
        return True

    def unset_named_weights(self, weights_name: str) -> bool:
        if weights_name not in self._replaced:
            return False
        self._initializer(weights_name).const_value = self._replaced.pop(weights_name)
        return True

    def get_weights_location(self, weights_name: str) -> TensorLocation:
        return TensorLocation.HOST

    def get_tensors_with_dynamic_range(self) -> list[str]:
        return list(self._ranges)

    def get_dynamic_range(self, tensor_name: str) -> tuple[float, float] | None:
        return tuple(self._ranges[tensor_name]) if tensor_name in self._ranges else None

    @fails_with(False)
    def set_dynamic_range(self, tensor_name: str, range: tuple[float, float]) -> bool:
        if tensor_name not in self._ranges:
            raise OptionError(
                f"{tensor_name!r} has no dynamic range.", did_you_mean(tensor_name, self._ranges)
            )
        magnitude = max(map(math.fabs, range))
        self._ranges[tensor_name] = (-magnitude, magnitude)
        return True

    @fails_with(False)
    def refit_cuda_engine(self) -> bool:
        """The engine and its contexts keep the old weights if this fails."""
        model, old = self._model(), self._engine.kiln
        calibrated = old.precision in QUANTIZED_PRECISIONS and not is_quantized(model)
        with self._logging_warnings():
            new = tk.build(
                model,
                precision=old.precision,
                ranges=self._ranges if calibrated else None,
                shapes={spec.name: spec.range or spec.shape for spec in old.inputs},
                device=old.device,
                targets=old.report["targets"],
            )
        notes = self._engine._notes
        new.metadata.update(old.metadata)
        dataclasses.replace(notes, refit={**(notes.refit or {}), "model": _encoded(model)}).store(new)
        ICudaEngine.__init__(self._engine, self._engine.logger, new)
        self._replaced.clear()
        return True

    def refit_cuda_engine_async(self, stream_handle: int) -> bool:
        return self.refit_cuda_engine()

    def _model(self) -> ir.Model:
        if self._engine._notes.refit is None:
            raise OptionError("The engine cannot be refitted.", hint="Build it with BuilderFlag.REFIT.")
        if self._source is None:
            self._source = frontends.read_model(base64.b64decode(self._engine._notes.refit["model"])).model
        return self._source

    def _initializer(self, name: str) -> ir.Value:
        initializers = self._model().graph.initializers
        if name not in self._weights:
            raise OptionError(f"There are no weights {name!r} to refit.", did_you_mean(name, self._weights))
        return initializers[self._weights[name]]


class OnnxParserRefitter(OnnxReader):
    """Sets every weight from an ONNX model of the same structure."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def refit_from_bytes(self, model: Any, path: str | None = None) -> bool:
        return self._take(path or memoryview(model).tobytes())

    def refit_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._take(model)

    @fails_with(False)
    def refit_model_proto(self) -> bool:
        return self._take(self._loaded_model())

    @fails_with(False)
    def _take(self, source: object) -> bool:
        self._refitter._model()
        given = frontends.read_model(source).model.graph.initializers
        names = self._refitter.get_all_weights()
        if missing := [name for name in names if name not in given]:
            raise OptionError(f"The model has no weights {missing[0]!r}.", "Pass one of the same structure.")
        return all(self._refitter.set_named_weights(name, constant(given[name])) for name in names)
