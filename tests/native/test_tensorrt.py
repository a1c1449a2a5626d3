"""C++ programs that were written for TensorRT, against our headers."""

import os
import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import tensorkiln as tk
from tensorkiln.compat.tensorrt import enums
from tensorkiln.engine.file import write_engine
from tests.quantize.test_number_formats import fp8_linear
from tests.support import caffe
from tests.support.native import ROOT, run, without_preload
from tests.support.samples import batch_of, classifier, decibels, model_from, toy_gpu_engine

pytestmark = pytest.mark.heavy
NVINFER = "tensorkiln-nvinfer"
F = np.float32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device, the compiler's options for it, and the programs' environment."""
    if request.param == "cpu":
        return "cpu", [], {"CUDA_VISIBLE_DEVICES": ""}
    nvcc = shutil.which("nvcc") or pytest.skip("needs the CUDA toolkit")
    toolkit = os.path.realpath(f"{os.path.realpath(nvcc)}/../..")
    return "cuda", ["-isystem", f"{toolkit}/include", f"-L{toolkit}/lib64", "-lcudart_static", "-lrt"], {}


def test_a_statically_linked_plugin_runs_an_fp16_espcn_with_no_python(installed, place, data, tmp_path):
    device, options, environment = place
    with tk.build(data / "models/espcn_x3.onnx", precision="fp16", device=device, tune=False) as built:
        built.save(tmp_path / "espcn.engine")
    x = np.asarray(Image.open(data / "sr/baby.png").convert("L").resize((224, 224)), F)[None, None] / 255
    x.tofile(tmp_path / "input")
    plugin = tmp_path / "libupscaler.so"
    options = "-shared", "-fPIC", "-DTENSORKILN_TENSORRT=8", *options
    installed.compile("upscaler_plugin.cpp", plugin, *options, package=NVINFER, static=True, standard="c++11")
    host = installed.compile("plugin_host.cpp", tmp_path / "host", package=None)

    leaks = {"ASAN_OPTIONS": "detect_leaks=0"}  # what outlives ONNX Runtime is left to the system
    printed = run(host, cwd=tmp_path, env=environment | leaks)

    assert ("runs on the CPU" in printed) == (device == "cpu") and "host memory" not in printed
    with tk.load(tmp_path / "espcn.engine", device) as python:
        for name in ("first", "second"):
            assert (tmp_path / name).read_bytes() == python.run(x)["output"].tobytes()
    linked = set(re.findall(r"(lib[\w+-]+)\.so\S* =>", run("ldd", plugin, env={})))
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++", "libz", "libcrypto"}
    assert "libc" in linked and linked - {"libasan", "libubsan"} <= system


def test_a_caffe_fcn_builds_in_int8_with_twenty_and_with_six_classes(
    installed, place, data, tmp_path, side=32
):
    """It is FCN-8s with a sixteenth of its channels, and seeded weights, which the guard partly distrusts."""
    device, options, environment = place
    text = (
        (data / "models/architectures/fcn8s_deploy.prototxt").read_text().replace("dim: 500", f"dim: {side}")
    )
    for classes in (20, 6):
        sizes = {"21": classes} | {str(size): size // 16 for size in (64, 128, 256, 512)} | {"4096": 32}
        path = tmp_path / f"fcn{classes}.prototxt"
        path.write_text(
            re.sub(r"(?<=num_output: )\d+", lambda found, sizes=sizes: str(sizes[found[0]]), text)
        )
        caffe.with_seeded_weights(path)
    for suffix in ("prototxt", "caffemodel", "cache"):
        (tmp_path / f"cached.{suffix}").symlink_to(f"fcn6.{suffix}")
    photos = [Image.open(path).resize((side, side)) for path in sorted((data / "streets/images").iterdir())]
    images = np.ascontiguousarray(np.stack(photos).transpose(0, 3, 1, 2), F) / 255
    images[2:].tofile(tmp_path / "calibration")
    images[:2].tofile(tmp_path / "input")
    options = "-DTENSORKILN_TENSORRT=7", *options
    program = installed.compile(
        "caffe_int8.cpp", tmp_path / "program", *options, package=NVINFER, standard="c++11"
    )

    printed = run(program, "fcn20", "fcn6", "cached", cwd=tmp_path, env=without_preload() | environment)

    assert re.findall(r"from (\d+) batches", printed) == ["5", "5", "0"]
    assert re.findall(r"has (\d+) classes", printed) == ["20", "6", "6"]
    for classes in (20, 6):
        assert (tmp_path / f"fcn{classes}.cache").read_text().startswith("TRT-7203-EntropyCalibration\n")
        scores = np.fromfile(tmp_path / f"fcn{classes}.scores", F).reshape(2, classes, side, side)
        with tk.load(tmp_path / f"fcn{classes}.engine", device) as int8:
            in_float = (x for x in int8.report["layers"] if x["macs"] and x["precision"] != "int8")
            assert all("accuracy guard" in layer["reason"] for layer in in_float)
            assert int8.report["int8_mac_fraction"] > 0.25
            np.testing.assert_array_equal(scores, int8.run(images[:2])["score"])
        with tk.build(tmp_path / f"fcn{classes}.prototxt", device="cpu") as fp32:
            assert decibels(scores, fp32.run(images[:2])["score"]) > 17  # the guard's 20 dB, on new images
    with tk.load(tmp_path / "cached.engine", device) as cached:
        assert cached.report["calibration"]["source"] == "cache" and cached.report["int8_mac_fraction"] > 0.9
        assert (tmp_path / "cached.scores").read_bytes() == cached.run(images[:2])["score"].tobytes()


@pytest.fixture(scope="module")
def calls(installed, tmp_path_factory):
    return installed.compile("trt_calls.cpp", tmp_path_factory.mktemp("calls") / "program", package=NVINFER)


def test_profiles_layers_output_allocators_and_mistakes(calls, tmp_path):
    onnx.save(classifier(), tmp_path / "classifier.onnx")
    onnx.save(model_from("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }"), tmp_path / "nonzero.onnx")
    (tmp_path / "mean.binaryproto").write_bytes(caffe.blob(np.arange(24).reshape(1, 2, 3, 4), old=True))
    onnx.save(fp8_linear("trt.TRT_FP8")[0], tmp_path / "fp8.onnx")
    (x := batch_of(6)).tofile(tmp_path / "x")

    run(calls, cwd=tmp_path, env=without_preload() | {"CUDA_VISIBLE_DEVICES": ""})

    with tk.load(tmp_path / "profiles.engine", "cpu") as engine:
        assert engine.precision == "fp16"
        assert (tmp_path / "profiles.y").read_bytes() == engine.run(x)["y"].tobytes()
    for precision in ("bf16", "fp8"):
        with tk.load(tmp_path / f"{precision}.engine", "cpu") as engine:
            assert engine.precision == precision
    assert np.fromfile(tmp_path / "nonzero.y", np.int64).tolist() == [1, 3]
    conv = np.einsum("nchw,oc->nohw", x[:, :, ::2, ::2], [[1, 2, 3], [-1, -2, -3]]) + np.reshape(
        [0.5, 0], (2, 1, 1)
    )
    pooled = np.maximum(conv, conv / 4).reshape(6, 2, 4, 2, 4, 2).max((3, 5))
    total = pooled.repeat(2, 2).repeat(2, 3) + conv
    expected = np.concatenate([total, 3 * total], 1).transpose(0, 2, 3, 1).ravel()
    np.testing.assert_allclose(np.fromfile(tmp_path / "layers.y", F), expected, atol=1e-5)


@pytest.mark.parametrize("python", ["/absent/python", "/bin/false"])
def test_without_the_python_builder_the_error_says_how_to_get_it(calls, python):
    printed = run(calls, status=3, env={"TENSORKILN_PYTHON": python})
    assert python in printed and "pip install" in printed


def test_a_builder_that_is_killed_fails_each_call_and_the_program_goes_on(calls, tmp_path):
    dying = tmp_path / "python"
    code = "import os, signal; from tensorkiln.compat.tensorrt import bridge as b"
    code += "; b.create_builder = lambda: os.kill(os.getpid(), signal.SIGKILL); b._main('10')"
    dying.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{code}"\n')
    dying.chmod(0o755)
    printed = run(calls, status=3, env=without_preload() | {"TENSORKILN_PYTHON": str(dying)})
    assert "ended with signal 9" in printed


def test_on_a_gpu_the_driver_tells_device_pointers_from_host_ones(installed, stand_in_driver, tmp_path):
    write_engine(toy_gpu_engine(), tmp_path / "toy.engine")
    options = "-DTENSORKILN_TENSORRT=8", stand_in_driver, f"-Wl,-rpath,{stand_in_driver.parent}"
    run(
        installed.compile("trt_pointers.cpp", tmp_path / "program", *options, package=NVINFER),
        cwd=tmp_path,
        env={},
    )


def test_the_headers_number_each_enumerator_as_python_does():
    text = (ROOT / "native/nvinfer/include/tensorkiln/enums.h").read_text()
    found = re.findall(r"^KILN_ENUM\((\w+), (\d+),([^)]*)\)", text, re.MULTILINE)
    assert len(found) > 30
    for name, count, members in found:
        numbers, number = {}, -1
        for member, given in re.findall(r"k(\w+)(?: = (\d+))?", members):
            number = numbers[member] = int(given or number + 1)
        assert max(numbers.values()) + 1 == int(count), name
        if name not in ("OptProfileSelector", "TempfileControlFlag"):  # which never cross as members
            assert numbers == {member: getattr(enums, name)[member].value for member in numbers}


def test_a_project_that_finds_tensorrt_by_its_files_builds(installed, tmp_path):
    """As CMake's finders do: the version from a header's text, and the libraries by NVIDIA's names."""
    (tmp_path / "main.cpp").write_text(
        '#include "NvInfer.h"\n#include "NvOnnxParser.h"\n'
        "struct : nvinfer1::ILogger { void log(Severity, const char*) noexcept override {} } logger;\n"
        "int main() { delete nvinfer1::createInferRuntime(logger); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        """cmake_minimum_required(VERSION 3.18)
        project(user CXX)
        find_path(headers NvInfer.h HINTS ${TENSORRT}/include REQUIRED)
        file(STRINGS ${headers}/NvInferVersion.h major REGEX "define NV_TENSORRT_MAJOR")
        message(STATUS "${major}.")
        add_executable(by_files main.cpp)
        target_include_directories(by_files PRIVATE ${headers} ${TENSORRT}/cuda/include)
        target_link_directories(by_files PRIVATE ${TENSORRT}/lib ${TENSORRT}/cuda/lib)
        target_link_libraries(by_files nvinfer nvinfer_plugin nvonnxparser nvparsers nvcaffe_parser cudart)
        find_package(tensorkiln REQUIRED)
        add_executable(by_package main.cpp)
        target_link_libraries(by_package tensorkiln::kiln_nvinfer_static)"""
    )
    settings = (
        f"-DTENSORRT={installed.prefix}/lib/tensorkiln/tensorrt",
        f"-DCMAKE_PREFIX_PATH={installed.prefix}",
    )
    flags = f"-DCMAKE_CXX_FLAGS={' '.join(installed.flags)}"
    printed = run("cmake", "-S", tmp_path, "-B", tmp_path, *settings, flags, env=without_preload())
    assert "-- #define NV_TENSORRT_MAJOR 10." in printed
    run("cmake", "--build", tmp_path, env=without_preload())
    for name in ("by_files", "by_package"):
        run(tmp_path / name, env={})
    assert not [*installed.prefix.glob("include/Nv*"), *installed.prefix.glob("lib/libnv*")]
