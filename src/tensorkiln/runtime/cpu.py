"""Runs a CPU plan on ONNX Runtime, which is imported when the first plan is loaded."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.cpu_plan import CpuPlan, OnnxGraph, OperatorCall, Session
from tensorkiln.engine.errors import (
    InputError,
    KilnError,
    MissingDependencyError,
    ModelError,
    OutOfMemoryError,
)
from tensorkiln.engine.memory import require_host_memory
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.operators import find_operator

_SETTINGS = {
    # Its own Q/DQ rewrites saturate on AVX2, merge roundings, and quantize layers that we left in float.
    "session.disable_quant_qdq": "1",
    "session.disable_double_qdq_remover": "1",
    # A graph's external data comes from the engine. No path in it can name a file beneath this one.
    "session.model_external_initializers_file_folder_path": os.devnull,
    "session.load_model_format": "ONNX",
}
_WRONG_REWRITES = (
    "ReshapeFusion",  # puts -1 into shapes that it does not know, which then fail on an empty batch
    "GatherToSliceFusion",  # takes the -1 that ends a falling Range for the last position
    "Pad_Fusion",  # turns a border of zeros into a max pool's own padding, which never wins
)


class CpuProgram:
    """Safe to run from several threads. `transient` suits a program that runs briefly, or beside others.

    Such a program frees its memory after each run, unless it `keeps_memory`, which spares the page faults.
    Its outputs may be views of its inputs: NumPy gives up Python's lock to test each pair, which with the
    hundreds that calibration has would make its threads queue.
    With `trace`, ONNX Runtime writes the time of each node into that folder when the program is dropped.
    """

    def __init__(
        self,
        plan: CpuPlan,
        tensors: Mapping[str, Array],
        threads: int | None = None,
        transient: bool = False,
        trace: Path | None = None,
        keeps_memory: bool = False,
    ) -> None:
        self._outputs, self._transient = plan.outputs, transient
        self._steps = [
            _Session(_fastest_exact(step), tensors, threads, transient, trace, keeps_memory)
            if isinstance(step, Session)
            else _Call(step, tensors)
            for step in plan.steps
        ]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        values = dict(feeds)
        try:
            for step in self._steps:
                values.update(step.run(values))
            return {
                name: values[name] if self._transient else _unshared(values[name], feeds)
                for name in self._outputs
            }
        except KeyError as error:
            raise InputError(f"Tensor {error} was not given.", "Pass every input of the model.") from error


def _unshared(output: Array, feeds: Mapping[str, Array]) -> Array:
    """An output that is just an input must not change when the caller reuses that input's memory."""
    arrays = (feed for feed in feeds.values() if isinstance(feed, np.ndarray))
    shared = isinstance(output, np.ndarray) and any(np.may_share_memory(output, feed) for feed in arrays)
    return output.copy() if shared else output


@functools.cache
def onnx_runtime() -> ModuleType:
    """The `onnxruntime` module, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise MissingDependencyError(
            f"Running on the CPU needs ONNX Runtime, which cannot be imported: {error}.",
            hint="Run: pip install onnxruntime",
        ) from error
    onnxruntime.disable_telemetry_events()
    module: ModuleType = onnxruntime
    return module


def _fastest_exact(step: Session) -> OnnxGraph:
    return step.signed if step.signed is not None and signed_weights_are_exact(step.probe) else step.graph


@functools.lru_cache(maxsize=8)
def signed_weights_are_exact(probe: bytes) -> bool:
    session = _Session(OnnxGraph(probe, {}), {}, threads=1, transient=True)
    return bool(np.all(session.run({"x": np.full((1, 64, 4, 4), 255, np.uint8)}).get("exact", False)))


def _default_threads() -> int:
    """0 leaves the choice to ONNX Runtime, which counts the machine's cores and not those we may use."""
    return 0 if usable_cores() == os.cpu_count() else usable_cores()


def _open(model: bytes, options: Any) -> Any:
    """ONNX Runtime's rewrites can break a valid graph, which then runs without them."""
    ort = onnx_runtime()
    session = functools.partial(
        ort.InferenceSession, model, options, ["CPUExecutionProvider"], enable_fallback=0
    )
    with contextlib.suppress(Exception):
        return session(disabled_optimizers=_WRONG_REWRITES)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return session()


class _Session:
    def __init__(
        self,
        graph: OnnxGraph,
        tensors: Mapping[str, Array],
        threads: int | None,
        transient: bool,
        trace: Path | None = None,
        keeps_memory: bool = False,
    ) -> None:
        ort = onnx_runtime()
        stored = sum(tensors[weight.source].nbytes for weight in graph.weights.values())
        require_host_memory(2 * stored, "Loading the weights on the CPU")
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or _default_threads()
        options.enable_cpu_mem_arena = keeps_memory or not transient
        if transient:
            # The default order leaves the branches that observe tensors to the end, so it holds them all.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = False  # which takes all the memory a second time
        if trace is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace / str(id(self)))
        spinning = "session.intra_op.allow_spinning", "0" if transient else "1"
        for key, value in (*_SETTINGS.items(), spinning, ("session.force_spinning_stop", "1")):
            options.add_session_config_entry(key, value)
        try:
            weights = [
                ort.OrtValue.ortvalue_from_numpy(weight.resolve(tensors)) for weight in graph.weights.values()
            ]
            if weights:
                options.add_external_initializers(list(graph.weights), weights)
            self._session = _open(graph.model, options)
            self._inputs = [entry.name for entry in self._session.get_inputs()]
            self._outputs = [entry.name for entry in self._session.get_outputs()]
        except Exception as error:  # ONNX Runtime's errors have no common base
            hint = "Check the model with `onnx.checker`, or cut the graph ahead of that layer with --output."
            raise _translated(error, ModelError, "The model cannot be loaded on the CPU", hint) from error

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {name: values[name] for name in self._inputs}
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
        except Exception as error:
            hint = "Check that the inputs have the shapes and values that the model was made for."
            if any(np.ndim(array) == 4 for array in feeds.values() if isinstance(array, np.ndarray)):
                hint += " To give images one size, build with --resize HxW or --shape NAME=NxCxHxW."
            raise _translated(error, InputError, "The model failed on these inputs", hint) from error


def _translated(error: Exception, kind: type[KilnError], what: str, hint: str) -> KilnError:
    """ONNX Runtime's message, without its status codes and places in its own source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|cpp|h):\d+ (?:[^\n]*?\)(?: const)?(?: \[with [^\]]*\])? |\w+ )?", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node. Name:('.*?') Status Message:",
        r"in layer \2 (\1):",
        text,
    )
    text = re.sub(r" \(tensorkiln\.cpu\.\d+\)|_nchwc\b", "", " ".join(text.split()))[:600].rstrip(".")
    if isinstance(error, MemoryError) or re.search(r"bad_alloc|Failed to allocate|Integer overflow", text):
        return OutOfMemoryError(f"The host ran out of memory. {text}.", "Use a smaller batch or input size.")
    return kind(f"{what}: {text}.", hint)


class _Call:
    def __init__(self, call: OperatorCall, tensors: Mapping[str, Array]) -> None:
        if (operator := find_operator(call.domain, call.op)) is None:
            raise MissingDependencyError(
                f"Layer {call.layer!r} needs the operator {call.op!r} of domain {call.domain!r}, "
                "which is not registered.",
                hint=f"Call tensorkiln.register_operator({call.op!r}, function) before loading the engine.",
            )
        self._call = call
        self._function = operator.function
        self._constants = {name: weight.resolve(tensors) for name, weight in call.constants.items()}
        arrays = {name: weight.resolve(tensors) for name, weight in call.tensor_attributes.items()}
        self._attributes: dict[str, Any] = call.attributes | arrays

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        call, known = self._call, {**values, **self._constants}
        arrays = [_read_only(known[name]) if name else None for name in call.inputs]
        try:
            result = self._function(*arrays, **self._attributes)
            results = list(result) if isinstance(result, tuple | list) else [result]
            if len(results) != len(call.outputs) or any(item is None for item in results):
                raise ValueError(f"it must return {len(call.outputs)} array(s), not {result!r:.80}")
            typed = zip(call.outputs, results, call.dtypes, strict=True)
            return {name: np.array(item, dtype or None, order="C") for name, item, dtype in typed}
        except Exception as error:
            raise ModelError(
                f"Your operator {call.op!r} failed in layer {call.layer!r}: {type(error).__name__}: {error}",
                hint="Fix the function that was given to tensorkiln.register_operator.",
            ) from error


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
