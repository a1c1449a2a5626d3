"""Engines for the conformance cases and the fuzzer, and a way to edit their headers."""

import dataclasses
import functools
import json
import struct
import zlib

import numpy as np

import tensorkiln as tk
from tensorkiln.engine.cpu_plan import CpuPlan, OperatorCall, Session
from tensorkiln.engine.cuda_plan import (
    CpuSegment,
    InputLevels,
    Kernel,
    Launch,
    Persistence,
    Pointer,
    Port,
    QuantizedInput,
    Task,
    TensorMap,
)
from tensorkiln.engine.file import engine_parts, frame
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.sizes import Formula
from tensorkiln.engine.weights import TensorStore
from tests.support import toy_plan
from tests.support.samples import model_from, toy_gpu_engine


def to_bytes(data):
    return b"".join(engine_parts(data))


def split(content):
    """An engine's header as a JSON value, and its blobs as they are stored."""
    position = 80 + struct.unpack_from("<Q", content, 32)[0]
    header, blobs = json.loads(zlib.decompress(content[80:position])), []
    for entry in header["blobs"]:
        position += -position % 64 + entry["size"]
        blobs.append(content[position - entry["size"] : position])
    return header, blobs


def join(header, blobs):
    return b"".join(frame(json.dumps(header).encode(), blobs))


def cpu_segment(store, source, result):
    """result = −source"""
    text = f"(float[n, 4] {source}) => (float[n, 4] {result}) {{ {result} = Neg({source}) }}"
    data = tk.build(model_from(text), device="cpu").data
    store.update(data.tensors)
    return CpuSegment((source,), (result,), data.cpu)


def with_plan(segments, store, **changes):
    """An engine from `x` to `y`, both [n, 4], whose GPU plan has these segments."""
    data = toy_gpu_engine()
    plan = dataclasses.replace(toy_plan.plan_of(segments, ["y"]), **changes)
    return dataclasses.replace(data, cuda=(plan,), tensors={**data.tensors, **store})


@functools.cache
def engine_with_every_field():
    """It passes the checks, and no field has its default. Only its plan for the CPU can run."""
    store = TensorStore()
    weight = store.add(np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    recipe = weight.then("transpose", 2, 0, 1).then("pad", 4, 3, 3).then("crop", 3, 3, 9).then("flip", -1)
    recipe = recipe.then("multiply", 3, 2, 1, table=store.add(np.ones((1, 2, 3), np.float32)).source)
    recipe = recipe.then("reshape", -1, 3).then("cast", dtype="int8").then("toggle_sign")
    layer = Layer("mul", "Mul", "fp32", "cuda", 4, "asked for", "fp16", "int4")
    call = OperatorCall("own", "mine", "Own", ("y",), ("z",), ("",), {"a": 1}, {"c": weight}, {"t": weight})
    graph = dataclasses.replace(toy_gpu_engine().graph, weights={"unused": recipe})
    on_cpu = CpuPlan((Session(graph, graph, graph.model), call), ("z",), (layer,), 64)
    tiles = TensorMap(0, (16, "n"), (16,), (32, 8))
    launch = Launch(2, "n", (Pointer(0), tiles), "own", Formula("==", ("n", 2)), Persistence(2, 4))
    diamond = toy_plan.diamond(store)
    gpu = dataclasses.replace(
        diamond,
        outputs=(Port("y", "float32", ("n", 4), (0, -1)), Port("sizes", "int32", (1,))),
        constants=(dataclasses.replace(recipe, rest=(recipe,)),),
        tasks=(*diamond.tasks, Task(("last",), (launch,), (4,), precision="fp16")),
        late_conditions=("No row was found.",),
        ceiling=1 << 20,
        batch="n",
        quantized_input=QuantizedInput(InputLevels(0.5, -3.0, 1, True), 0, diamond.tasks[0]),
    )
    elf = b"\x7fELF".ljust(32, b"\0") + struct.pack("<QQ6xHHHH", 64, 120, 56, 1, 8, 1).ljust(96, b"\0")
    data = with_plan(
        [gpu, CpuSegment(("y",), ("z",), on_cpu)],
        store,
        kernels=(*toy_plan.KERNELS, Kernel("elf", elf, 32, 0)),
        layers=(layer,),
        memory={"arena": 1},
        tuned_on="a GPU",
        vision=(Kernel("resample", elf, 256, 0),),
    )
    ranged = dataclasses.replace(data.inputs[0], range=ShapeRange((1, 4), (2, 4), (8, 4)))
    notes = {"preprocess": {"mean": [0.5]}, "metadata": {"note": "é😀"}, "head": {"name": "classifier"}}
    return dataclasses.replace(data, inputs=(ranged,), tokenizer=b"{}", **notes)
