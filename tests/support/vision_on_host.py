"""Runs the kernels of `predict` on the host, with one thread in each block."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

HEADER = Path(__file__).with_suffix(".h")


@functools.cache
def library(text):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    for name in re.findall(r"^KERNEL (\w+)", text, re.MULTILINE):
        text += f'extern "C" int run_{name}(void* job, unsigned n) {{ return launch({name}, job, n); }}\n'
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++20", "-O1", "-ffp-contract=off", "-w", "-shared", "-fPIC", "-include", HEADER]
        subprocess.run(
            ["g++", *options, "-xc++", "-", "-o", f"{folder}/k.so"], input=text.encode(), check=True
        )
        return ctypes.CDLL(f"{folder}/k.so")


def load_kernel(text, name):
    launch = getattr(library(text), f"run_{name}")
    size = launch(None, 0)
    return [size], lambda blocks, args: launch(args[0].to_bytes(size, "little"), blocks)
