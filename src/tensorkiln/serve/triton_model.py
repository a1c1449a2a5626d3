"""Runs model.kiln in Triton Inference Server's Python backend.

`tensorkiln export --triton-server` copies this file into the model repository. It needs only the slim
distribution. If the model has operators of your own, register them here.

Tensors pass by DLPack. A Triton that was built for NumPy 1 gets the strides and sizes of NumPy 2's arrays
wrong, and would give wrong answers in silence.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

import tensorkiln as tk


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        self.engine = tk.load(Path(__file__).with_name("model.kiln"), device)
        self.batched = json.loads(arguments["model_config"]).get("max_batch_size", 0) > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton has put requests of like shapes together. If they fail as one, each is run alone."""
        if self.batched and len(requests) > 1:
            try:
                return self.run_together([self.feeds(request) for request in requests])
            except (tk.KilnError, ValueError):
                pass
        return [self.run_alone(request) for request in requests]

    def finalize(self) -> None:
        self.engine.close()

    def feeds(self, request: Any) -> dict[str, Any]:
        feeds = {}
        for spec in self.engine.inputs:
            given = backend.get_input_tensor_by_name(request, spec.name)
            array = given.as_numpy()
            if array.size:
                array = np.from_dlpack(given).view(array.dtype)
            feeds[spec.name] = array.reshape(()) if spec.shape == () else array  # Triton has no scalars
        return feeds

    def run_together(self, feeds: list[dict[str, Any]]) -> list[Any]:
        outputs = self.engine.run({name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]})
        ends = np.cumsum([len(next(iter(one.values()))) for one in feeds])
        if any(len(array) != ends[-1] for array in outputs.values()):
            raise ValueError("The outputs do not have a row for each sample.")
        parts = {name: np.split(array, ends[:-1]) for name, array in outputs.items()}
        return [response({name: rows[index] for name, rows in parts.items()}) for index in range(len(feeds))]

    def run_alone(self, request: Any) -> Any:
        try:
            return response(self.engine.run(self.feeds(request)))
        except tk.KilnError as error:
            invalid = isinstance(error, tk.InputError)
            code = backend.TritonError.INVALID_ARG if invalid else backend.TritonError.INTERNAL
            return backend.InferenceResponse([], error=backend.TritonError(str(error), code))


def response(outputs: dict[str, Any]) -> Any:
    return backend.InferenceResponse([tensor(name, np.atleast_1d(array)) for name, array in outputs.items()])


def tensor(name: str, array: Any) -> Any:
    if not array.size:
        return backend.Tensor(name, array)
    return backend.Tensor.from_dlpack(name, np.array(array, order="C"))
