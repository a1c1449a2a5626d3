"""`tensorkiln trtexec` and `tensorkiln tao-converter`."""

import json
import re

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.builder import supervision
from tensorkiln.compat.trtexec import flags, report
from tests.support.samples import command, decibels
from tests.support.trt import normal, reference, small_model

X = normal(12, 3, 12, 12)
(Y,) = reference(small_model(), {"x": X})
QUICK = ("--warmUp=0", "--duration=0", "--builderOptimizationLevel=0")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "table"
    tk.build(small_model(), calibration=X, method="minmax", cache=path, device="cpu")
    return path.read_bytes()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, cache):
    """Builds run in this process, which is quicker. The situations' tests use a real child."""
    monkeypatch.setattr(supervision, "supervised", lambda job, progress: job(progress=progress))
    monkeypatch.chdir(tmp_path)
    onnx.save(small_model(), "model.onnx")
    (tmp_path / "cal.bin").write_bytes(cache)
    return tmp_path


@pytest.mark.parametrize(("switches", "precision"), [("--bf16", "bf16"), ("--fp8 --calib=cal.bin", "fp8")])
def test_trtexec_builds_in_bf16_and_fp8(switches, precision):
    arguments = "--onnx=model.onnx", "--saveEngine=e.plan", "--shapes=x:12x3x12x12", *switches.split()
    done = command("trtexec", *arguments, *QUICK)
    assert done.status == 0, done.err
    with tk.load("e.plan") as engine:
        assert engine.precision == precision and decibels(engine.run(X)["y"], Y) > 22


def test_trtexec_builds_runs_reports_and_exports(folder):
    X[:2].tofile("x.bin")
    arguments = """--onnx=model.onnx --int8 --calib=cal.bin --saveEngine=e.plan --minShapes=x:1x3x12x12
        --avgRuns=5 --optShapes='x':4x3x12x12 --maxShapes=x:8x3x12x12 --shapes=x:2x3x12x12
        --loadInputs=x:x.bin --iterations=12 --exportTimes=t.json --exportProfile=p.json
        --exportOutput=o.json --exportLayerInfo=l.json --workspace=1 --profilingVerbosity=detailed
        --precisionConstraints=obey --layerPrecisions=sec*:fp32 --dumpProfile"""
    done = command("trtexec", "--trt-version", "8", *arguments.split(), *QUICK)
    lines = done.out.splitlines()
    assert done.status == 0, done.err
    assert lines[0].startswith("&&&& RUNNING TensorRT.trtexec [TensorRT v8601] # tensorkiln trtexec --onnx=")
    assert lines[-1] == lines[0].replace("RUNNING", "PASSED")
    assert all(re.match(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] ", line) for line in lines[1:-1])
    keys = ("min", "max", "mean", "median", r"percentile\(90%\)", r"percentile\(95%\)", r"percentile\(99%\)")
    for name in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"):
        assert re.search(rf"\] {name}: " + ", ".join(rf"{key} = \S+ ms" for key in keys) + "\n", done.out)
    times, profile, output, layers = (json.loads((folder / f"{name}.json").read_text()) for name in "tpol")
    seconds = (times[-1]["endD2hMs"] - times[0]["startH2dMs"]) / 1000
    assert float(re.search(r"Throughput: (\S+) qps", done.out)[1]) == pytest.approx(12 / seconds, rel=1e-4)
    assert all(run["latencyMs"] == run["h2dMs"] + run["computeMs"] + run["d2hMs"] for run in times[:1])
    assert len(times[0]) == 12 and sum(row["percentage"] for row in profile[1:]) == pytest.approx(100)
    assert (output[0]["name"], output[0]["dimensions"]) == ("y", "2x5x6x6")
    assert decibels(np.reshape(output[0]["values"], Y[:2].shape), Y[:2]) > 28
    precisions = {layer["Name"]: layer["Precision"] for layer in layers["Layers"]}
    assert (precisions["first"], precisions["second"]) == ("INT8", "FP32")
    assert tk.load("e.plan", device="cpu").inputs[0].range.max == (8, 3, 12, 12)

    done = command("trtexec", "--trt-version", "7", "--loadEngine=e.plan", "--dumpOutput", *QUICK)
    assert done.status == 0 and re.search(r"\] throughput: \S+ qps", done.out) and "y: (4x5x6x6)" in done.out
    done = command("trtexec", "--loadEngine=e.plan", "--shapes=x:9x3x12x12")
    assert done.status == 1 and "1..8" in done.err


def test_trtexec_times_int8_on_noise_but_never_saves_it(folder):
    done = command("trtexec", "--onnx=model.onnx", "--int8", "--sparsity=enable", *QUICK)
    assert done.status == 0 and all(
        words in done.err for words in ("noise", "1x3x12x12", "--sparsity has no")
    )
    done = command("trtexec", "--onnx=model.onnx", "--int8", "--saveEngine=e")
    assert done.status == 1 and "not saved" in done.err and not (folder / "e").exists()
    arguments = ("--best", "--saveEngine=e", "--skipInference", "--outputIOFormats=fp16:chw")
    assert command("trtexec", "--onnx=model.onnx", *arguments, *QUICK).status == 0
    engine = tk.load("e", device="cpu")
    assert (engine.precision, engine.outputs[0].dtype) == ("fp16", "float16")


def test_trtexec_takes_caffe_with_an_implicit_batch(folder):
    (folder / "net.prototxt").write_text(
        """input: "data" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
        layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
                inner_product_param { num_output: 7 } }
        layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }"""
    )
    done = command("trtexec", "--deploy=net.prototxt", "--output=prob", "--batch=3", "--dumpOutput", *QUICK)
    assert done.status == 0 and "prob: (3x7)" in done.out and "random" in done.err, done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--onnx=model.onnx --fp61", "Unknown option: --fp61\n.*fp16"),
        ("--onnx model.onnx", "--onnx has no value"),
        ("--fp16", "Model missing"),
        ("--onnx=absent.onnx", "absent.onnx"),
        ("--onnx=model.onnx --shapes=x:1y3", "Cannot read --shapes"),
        ("--onnx=model.onnx --shapes=input:1x3x12x12", "'input', which is not an input"),
        ("--onnx=model.onnx --shapes=y*:1x3x12x12", "'y\\*', which is not an input"),
        ("--onnx=model.onnx --profile=1 --optShapes=x:1x3x12x12", "not numbered from 0"),
        ("--onnx=model.onnx --builderOptimizationLevel=0 --timeRefit", "not refitted"),
        ("--onnx=model.onnx --builderOptimizationLevel=0 --saveDebugTensors=r:r.bin", "--markDebug=r"),
        ("--onnx=model.onnx --plugins=lib.so", "--plugins is not supported"),
        ("--onnx=model.onnx --useDLACore=0", "DLA"),
        ("--onnx=model.onnx --int8 --calib=absent", "absent does not exist"),
        ("--onnx=model.onnx --inputIOFormats=fp16:chw4", "'chw4'"),
        ("--onnx=model.onnx --saveEngine=model.onnx", "model.onnx"),
        ("--onnx=model.onnx --loadInputs=x:cal.bin --builderOptimizationLevel=0", "takes 1,728"),
        ("--loadEngine=model.onnx", "ONNX"),
    ],
)
def test_trtexec_fails_with_the_cause(arguments, words):
    done = command("trtexec", *arguments.split())
    assert done.status == 1 and done.out.splitlines()[-1].startswith("&&&& FAILED")
    assert re.search(words, done.err) and "[E]" in done.err, done.err


def test_trtexec_completes_profiles_that_are_given_in_part_and_by_pattern():
    arguments = """--onnx=model.onnx --vc --dumpOptimizationProfile --profile=0 --maxShapes=*:4x3x12x12
        --profile=1 --minShapes=x*:2x3x12x12 --maxShapes=x:8x3x12x12 --maxShapes=*:9x3x12x12
        --useProfile=1 --int8 --calibProfile=1"""
    done = command("trtexec", *arguments.split(), *QUICK)
    assert done.status == 0 and "--optShapes does not name 'x'" in done.err
    assert "(profile 0): min=4x3x12x12, opt=4x3x12x12, max=4x3x12x12" in done.out
    assert "(profile 1): min=2x3x12x12, opt=8x3x12x12, max=8x3x12x12" in done.out


def test_trtexec_refits_and_writes_raw_tensors(folder):
    onnx.save(other := small_model(seed=1), "other.onnx")
    X[:1].transpose(0, 2, 3, 1).tofile("x.bin")
    building = (
        "--onnx=model.onnx --refit --inputIOFormats=fp32:hwc --markDebug=r --saveEngine=e --timeDeserialize"
    )
    assert "Total deserialization time" in command("trtexec", *building.split(), *QUICK).out
    assert tk.__version__ in command("trtexec", "--loadEngine=e", "--getPlanVersionOnly").out.splitlines()[-2]
    arguments = "--loadEngine=e --refitFromOnnx=other.onnx --dumpRawBindingsToFile --saveDebugTensors=r:r.bin"
    done = command("trtexec", *arguments.split(), "--loadInputs=*:x.bin", *QUICK)
    assert done.status == 0 and np.fromfile("r.bin", np.float32).shape == (8 * 12 * 12,)
    found = np.fromfile("y.output.1.5.6.6.fp32.raw", np.float32)
    np.testing.assert_allclose(found, reference(other, {"x": X[:1]})[0].reshape(-1), atol=1e-2)
    again = command("trtexec", *arguments.split(), "--loadInputs=x:x.input.1.12.12.3.fp32.raw", *QUICK)
    assert again.status == 1 and "would overwrite" in again.err


def test_trtexec_takes_the_values_of_a_shape_input_as_its_shape():
    text = """<ir_version: 8, opset_import: ["": 13]>
        g (float[12] x, int64[2] sizes) => (float[a, b] y) { y = Reshape(x, sizes) }"""
    onnx.save(onnx.parser.parse_model(text), "reshape.onnx")
    done = command("trtexec", "--onnx=reshape.onnx", "--optShapes=sizes:3x4", *QUICK)
    assert "Output binding for y with dimensions 3x4" in done.out


def test_trtexec_reads_names_and_units_as_the_original_does():
    parsed = flags.parse(
        ["--shapes='in:0':1x3,b:scalar", "--shapes=c:0:2", "--memPoolSize=workspace:0.5,tactic:2G"]
    )
    assert parsed["shapes"] == {"in:0": (1, 3), "b": (), "c:0": (2,)}
    assert parsed["memPoolSize"] == {"workspace": 1 << 19, "tactic": 2 << 30}
    assert [report.percentile(range(1, 11), share) for share in (0, 75, 99, 100)] == [1, 8, 10, 10]
    assert "--saveEngine" in command("trtexec", "--help").out


def test_tao_converter_builds_for_its_largest_batch():
    arguments = "-k key -d 3,12,12 -t int8 -b 6 -m 6 -w 15000000000 -o y,r model.onnx"
    done = command("tao-converter", *arguments.split())
    assert done.status == 0, done.err
    engine = tk.load("saved.engine", device="cpu")
    assert (engine.precision, engine.inputs[0].range.max) == ("int8", (6, 3, 12, 12))
    outputs = engine.run(X[:5])
    assert list(outputs) == ["y", "r"] and decibels(outputs["y"], Y[:5]) > 28
    assert (
        command("tao-converter", "model.onnx", "-p", "x,1x3x12x12,2x3x12x12,3x3x12x12", "-e", "e").status == 0
    )
    assert tk.load("e", device="cpu").inputs[0].range.opt == (2, 3, 12, 12)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-k key -d 3,12,12 model.etlt", 1, "(?s)encrypted.*TAO 5.0.*decode_etlt"),
        ("-d 3,24,24 model.onnx", 1, r"-d is \(3, 24, 24\)"),
        ("-t int8 -c absent model.onnx", 1, "absent, which does not exist"),
        ("-u 0 model.onnx", 1, "DLA"),
        ("-o boxes model.onnx", 1, "no tensor 'boxes'"),
        ("-d 3,a model.onnx", 2, "not a whole number"),
    ],
)
def test_tao_converter_refuses_with_the_cause(folder, arguments, status, words):
    (folder / "model.etlt").write_bytes(np.random.default_rng(0).bytes(4000))
    done = command("tao-converter", *arguments.split())
    assert done.status == status and re.search(words, done.err), done.err
    assert not (folder / "saved.engine").exists()
