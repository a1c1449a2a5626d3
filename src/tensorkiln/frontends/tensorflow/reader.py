"""Starts the conversion, and reads what it wrote. A crash of TensorFlow's ends only the child."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx_ir as ir

from tensorkiln.engine import errors
from tensorkiln.frontends import onnx_file
from tensorkiln.frontends.locate import Origin
from tensorkiln.frontends.source import Request, SourceModel

_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}


def read(path: Path, kind: str, request: Request) -> SourceModel:
    if missing := [name for name in ("tensorflow", "tf2onnx") if importlib.util.find_spec(name) is None]:
        raise errors.MissingDependencyError(
            f"{path} is a TensorFlow model, and reading one needs {' and '.join(missing)}.",
            hint="Install the extra: pip install 'tensorkiln[tensorflow]'",
        )
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as name:
        folder = Path(name)
        shapes = {name: [span.min, span.opt, span.max] for name, span in request.shapes.items()}
        job = {
            "path": str(path),
            "kind": kind,
            "inputs": request.inputs,
            "outputs": request.outputs,
            "shapes": shapes,
        }
        child = subprocess.run(
            [sys.executable, "-P", "-m", "tensorkiln.frontends.tensorflow.child", str(folder)],
            input=json.dumps(job),
            env={**os.environ, **_QUIET, "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path)},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if not (folder / "result.json").exists():
            how = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
            last = " ".join(child.stderr.strip().splitlines()[-1:])[:400]
            raise errors.ModelError(
                f"TensorFlow stopped with {how} while reading {path}. {last}".strip(),
                hint="Check that `import tensorflow, tf2onnx` works, and that there is enough free memory.",
            )
        result = json.loads((folder / "result.json").read_text())
        if "error" in result:
            raise getattr(errors, result["error"], errors.ModelError)(result["message"], result["hint"])
        model = onnx_file.read_file(Origin(folder / "model.onnx"))
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.meta["aliases"] = (result["tensors"].get(value.name, value.name),)
    for value in model.graph.inputs:  # tf2onnx's names for sizes say nothing
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    return SourceModel(model, "tensorflow", tuple(result["notes"]))
