"""Runs a script with `tensorrt`, and what else it needs and lacks, resolved to our modules."""

from __future__ import annotations

import enum
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import shutil
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.compat import tensorrt, trt_convert
from tensorkiln.compat.standins import cudart, pycuda_driver
from tensorkiln.engine.errors import OptionError
from tensorkiln.runtime import cuda


def find_script(name: str) -> str:
    """A file, a folder with `__main__.py`, or a Python program on the PATH."""
    if Path(name).is_file() or Path(name, "__main__.py").is_file():
        return name
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if found is None:
        raise OptionError(f"There is no script {name}.", hint="Give the path of a Python file.")
    return found


def run_script(target: str, arguments: Sequence[str], *, module: bool) -> None:
    """As `python target arguments` would, or `python -m`. Whatever the script raises passes through."""
    redirect_imports()
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if module else Path(target).resolve().parent))
    if module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def redirect_imports() -> None:
    """For this process only. Nothing is installed."""
    sys.modules["tensorrt"] = sys.modules["tensorrt.tensorrt"] = tensorrt
    sys.modules["tensorflow.python.compiler.tensorrt.trt_convert"] = trt_convert
    has_gpu = cuda.available()
    if not has_gpu or importlib.util.find_spec("pycuda") is None:
        _stand_in_for_pycuda()
    if has_gpu:  # cuda-bindings 13 dropped the names that scripts use
        runtime, driver = (importlib.import_module(f"cuda.bindings.{name}") for name in ("runtime", "driver"))
    else:
        runtime, driver = cudart, sys.modules.get("cuda.bindings.driver") or _driver_types()
        _place("cuda.bindings.runtime", runtime)
        _place("cuda.bindings.driver", driver)
    _place("cuda.cudart", runtime)
    _place("cuda.cuda", driver)


def _stand_in_for_pycuda() -> None:
    device, array = pycuda_driver.Device(0), pycuda_driver.GPUArray
    _place("pycuda", _module("pycuda", __path__=[]))
    _place("pycuda.driver", pycuda_driver)
    _place("pycuda.tools", _module("pycuda.tools", make_default_context=device.make_context))
    for name in ("pycuda.autoinit", "pycuda.autoprimaryctx"):
        _place(name, _module(name, device=device, context=device.make_context()))
    makers = {"GPUArray": array, "empty": array, "zeros": array, "to_gpu": array.holding}
    _place("pycuda.gpuarray", _module("pycuda.gpuarray", **makers, to_gpu_async=array.holding))


def _driver_types() -> types.ModuleType:
    """The one name that scripts need of the driver, to tell its errors from the runtime's."""
    return _module("cuda.bindings.driver", CUresult=enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0}))


def _module(name: str, **contents: object) -> types.ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(contents)
    return module


def _place(name: str, module: types.ModuleType) -> None:
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            _place(parent, _module(parent, __path__=[]))
        setattr(sys.modules[parent], child, module)
    sys.modules[name] = module
