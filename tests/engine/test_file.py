import dataclasses
import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.engine.cuda_plan import Integer, Launch, Pointer, Port, Scratch
from tensorkiln.engine.file import engine_parts, frame, read_engine
from tensorkiln.engine.schema import ShapeRange, TensorSpec
from tensorkiln.engine.sizes import Formula
from tests.support.samples import batch_of, classifier, decibels, onnx_runtime_result, toy_gpu_engine

FORMAT_1 = Path(__file__).with_name("format-1.sample")


@pytest.fixture(scope="module")
def content():
    return b"".join(engine_parts(toy_gpu_engine()))


def test_a_file_of_format_1_still_loads_and_runs():
    """The sample was written by release 0.1.0. It is never made again: every later release must open it."""
    with tk.load(FORMAT_1, "cpu") as engine:
        assert (engine.precision, engine.report["format_version"]) == ("int8", 1)
        assert engine.report["targets"] == ["sm_80"]
        assert engine.metadata == {"note": "kept"}
        assert engine.preprocess == tk.Preprocess(mean=0.0, resize="crop")
        x = batch_of(4, seed=2)
        assert decibels(engine.run(x)["y"], onnx_runtime_result(classifier(), {"x": x})["y"]) > 30


def test_reading_and_writing_again_gives_the_same_bytes(content):
    assert b"".join(engine_parts(read_engine(content))) == content


def test_weights_are_stored_once_and_aligned():
    engine = tk.build(classifier(), device="cpu")
    content = engine.to_bytes()
    weights = classifier().graph.initializer[2].raw_data
    assert content.count(weights) == 1
    assert content.index(weights) % 64 == 0


def test_i2_every_changed_byte_is_noticed(content):
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 0x10
        with pytest.raises(tk.EngineFileError):
            read_engine(damaged)


def test_i2_every_truncation_is_named(content):
    for size in range(1, len(content)):
        with pytest.raises(tk.EngineFileError, match="truncated"):
            read_engine(content[:size])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: classifier().SerializeToString(), "is an ONNX model"),
        (lambda _: b"ptrt" + bytes(99), "is a TensorRT engine"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda _: b"hello", "not a tensorkiln engine"),
        (lambda content: b'\x0c\0\0\0{"task": 1}' + content, "15 other bytes in front"),
        (lambda content: content + b"\n", "1 other bytes after"),
        (lambda content: content.replace(b"\r\n", b"\n"), "text mode"),
    ],
)
def test_i2_a_file_that_is_no_engine_is_told_for_what_it_is(tmp_path, content, change, message):
    (tmp_path / "model.kiln").write_bytes(change(content))
    with pytest.raises(tk.EngineFileError, match=f"model.kiln .*{message}"):
        tk.load(tmp_path / "model.kiln")


@pytest.mark.parametrize(
    ("name", "message"), [("absent.kiln", "No such file"), (".", "Is a directory"), ("a\0", "null")]
)
def test_a_path_that_cannot_be_read(tmp_path, name, message):
    with pytest.raises(tk.EngineFileError, match=message):
        tk.load(f"{tmp_path}/{name}")


def test_i1_a_newer_format_names_both_releases(content):
    prefix = content[:8] + struct.pack("<I20s", 2, b"7.1.0") + content[32:48]
    header = content[80 : 80 + struct.unpack_from("<Q", content, 32)[0]]
    with pytest.raises(
        tk.EngineFileError, match=f"has format version 2.*7.1.0, and this is {tk.__version__}"
    ):
        tk.load(prefix + hashlib.sha256(prefix + header).digest() + content[80:])


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"[" * 100_000, "nested too deeply"),
        (b"\xff", "damaged"),
        (b'{"engine": 1, "blobs": [{"size": 9, "sha256": ""}]}', "blob 0 lies outside"),
        (
            b'{"engine": 1, "blobs": [{"size": 0, "sha256": "", "inflated": 99999999999}]}',
            "claim 99999999999",
        ),
    ],
    ids=["deep", "not text", "outside", "huge"],
)
def test_a_hostile_header_is_refused(header, message):
    with pytest.raises(tk.EngineFileError, match=message):
        tk.load(b"".join(frame(header, [])))


def changed(value, path, new):
    """A copy of a tree of dataclasses and tuples, with `new` at the dotted `path`."""
    if not path:
        return new(value) if callable(new) else new
    key, _, rest = path.partition(".")
    if key.isdigit():
        return tuple(changed(item, rest, new) if i == int(key) else item for i, item in enumerate(value))
    return dataclasses.replace(value, **{key: changed(getattr(value, key), rest, new)})


SEGMENT = "cuda.0.segments.0"


@pytest.mark.parametrize(
    ("path", "new", "message"),
    [
        (f"{SEGMENT}.tasks.0.launches.0", Launch(2, 1, ()), "launches kernel 2 of 2"),
        (f"{SEGMENT}.tasks.0.launches.0.args.0", Pointer(6), "points to buffer 6 of 6"),
        (f"{SEGMENT}.tasks.0.launches.0.args.0", Pointer(-1), "points to buffer -1"),
        (f"{SEGMENT}.tasks.0.launches.0.args.3", Integer("m"), "depends on 'm'"),
        (f"{SEGMENT}.tasks.0.launches.0.blocks", Formula("//", (1,)), "formula with '//' is malformed"),
        (f"{SEGMENT}.tasks.1.after", (1,), r"task 1 waits for \(1,\)"),
        (f"{SEGMENT}.scratch.0", Scratch(16, (2,)), "scratch 0 lies above"),
        (f"{SEGMENT}.inputs.0", Port("z", "float32", ("n", 4)), "which nothing gives"),
        (f"{SEGMENT}.outputs.0.dtype", "object", "'y' is 'object'"),
        (f"{SEGMENT}.constants.0.source", "absent", "lacks the tensor 'absent'"),
        (f"{SEGMENT}.constants.0", lambda weight: weight.then("reshape", 5), "cannot take the step"),
        (f"{SEGMENT}.constants.0", lambda weight: weight.then("transpose", 1), "cannot take the step"),
        (f"{SEGMENT}.constants.0", lambda weight: weight.then("cast", dtype="O"), "cannot take the step"),
        (f"{SEGMENT}.constants.0", lambda weight: weight.then("pad", 2**36), "is padded to"),
        ("cuda.0.kernels.0.threads", 4096, "4096 threads"),
        ("cuda.0.kernels.0.cubin", b"\x7fELF" + b"\xff" * 60, "cut short"),
        ("cuda.0.outputs", ("z",), "other outputs"),
        ("inputs.0", TensorSpec("x", "V99", (1,)), "has the type 'V99'"),
        ("inputs.0.range", ShapeRange((2, 4), (1, 4), (3, 4)), "has the range"),
        ("report", {}, "its report lacks"),
    ],
)
def test_a_plan_out_of_bounds_is_refused_although_its_checksums_hold(path, new, message):
    with pytest.raises(tk.EngineFileError, match=message):
        tk.load(b"".join(engine_parts(changed(toy_gpu_engine(), path, new))), "cpu")


@pytest.mark.parametrize("recompile", [False, True])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_graph_in_an_engine_cannot_read_a_file(tmp_path, monkeypatch, absolute, recompile):
    monkeypatch.chdir(tmp_path)
    Path("private").write_bytes(np.ones(4, np.float32).tobytes())

    def reading(serialized):
        model = type(classifier()).FromString(serialized)
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=str(tmp_path / "private") if absolute else "private")
        return model.SerializeToString()

    data = changed(changed(toy_gpu_engine(), "graph.model", reading), "cpu.steps.0.graph.model", reading)
    with pytest.raises(tk.KilnError):
        tk.load(b"".join(engine_parts(data)), "cpu", recompile=recompile)
