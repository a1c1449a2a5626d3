"""`tensorkiln export`."""

from __future__ import annotations

import enum
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import console, options, ray_options
from tensorkiln.engine.atomic import atomic_write
from tensorkiln.engine.errors import OptionError, WriteError
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.protection import protecting

if TYPE_CHECKING:
    from tensorkiln.engine.schema import EngineData

_LARGEST_MODEL = 2**31 - 2**24  # bytes of weights that one protobuf can hold beside its graph


class Runtime(enum.StrEnum):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


def export(
    engine: options.EnginePath,
    onnx: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the model, with Q/DQ nodes.")
    ] = None,
    runtime: Annotated[
        Runtime, typer.Option("--for", case_sensitive=False, help="The runtime whose rules the model keeps.")
    ] = Runtime.ONNXRUNTIME,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a TensorRT calibration cache of the source model."),
    ] = None,
    triton_server: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Add the engine to a model repository of Triton Inference Server."),
    ] = None,
    name: ray_options.ModelName = None,
    max_batch: ray_options.MaxBatch = 32,
    as_json: options.Json = False,
) -> None:
    """Write an engine as an ONNX model, a calibration cache, or a model for Triton Inference Server."""
    from tensorkiln.engine.file import read_engine

    if onnx is None and cache is None and triton_server is None:
        raise typer.BadParameter("Give --onnx FILE, --cache FILE or --triton-server DIR.")
    with protecting([engine], [onnx, cache]):
        data = read_engine(engine)
        contents = {cache: _cache(data)} if cache else {}
        contents |= {onnx: _model(data, runtime)} if onnx else {}
        folder = None
        if triton_server is not None:
            from tensorkiln.serve.triton import model_name, write_repository

            folder = write_repository(data, triton_server, model_name(name, engine), max_batch)
            if not as_json:
                console.say(f"Wrote {folder}, a model for Triton Inference Server")
    for path, content in contents.items():
        with atomic_write(path) as file:
            file.write(content)
        if not as_json:
            console.say(
                f"Wrote {path}, " + (f"a model for {runtime}" if path == onnx else "a calibration cache")
            )
    if as_json:
        written = {"onnx": onnx, "for": onnx and runtime, "cache": cache, "triton_server": folder}
        console.say_json({key: value and str(value) for key, value in written.items()})


def _cache(data: EngineData) -> bytes:
    from tensorkiln.quantize.calibrate.cache_formats import format_cache

    calibration = data.report.get("calibration") or {}
    if not calibration.get("ranges"):
        raise OptionError(
            f"This {data.precision} engine was not calibrated, so it has no ranges to write as a cache.",
            hint="Build it from the float model with --calib DATA. A Q/DQ model needs no cache.",
        )
    return format_cache(
        calibration["ranges"], calibration.get("method") or "minmax", (spec.name for spec in data.inputs)
    )


def _model(data: EngineData, runtime: Runtime) -> bytes:
    import onnx_ir as ir

    from tensorkiln.backends.portable import unpack_graph
    from tensorkiln.quantize.qdq.export import for_onnxruntime, for_tensorrt
    from tensorkiln.quantize.qdq.prequantized import is_quantized

    portable = unpack_graph(data.graph, data.tensors)
    if not is_quantized(portable):
        warnings.warn(
            f"The engine is {data.precision}, so the model is in float32.", KilnWarning, stacklevel=2
        )
    ranges = (data.report.get("calibration") or {}).get("ranges") or {}
    model = for_tensorrt(portable) if runtime is Runtime.TENSORRT else for_onnxruntime(portable, ranges)
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_MODEL:
        raise WriteError(
            "The model's weights pass the 2 GiB that one ONNX file holds.", "Export --cache instead."
        )
    return bytes(ir.to_proto(model).SerializeToString(deterministic=True))
