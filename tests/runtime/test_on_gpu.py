"""The GPU runtime on a real card, beside PyTorch and CuPy."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from benchmarks.endurance import images, model
from tensorkiln.runtime.cuda import Buffer, find_device
from tensorkiln.runtime.cuda.foreign import from_pointer
from tensorkiln.runtime.cuda.streams import Stream
from tests.support.gpu import held_memory

pytestmark = pytest.mark.gpu

SPIN = 200_000_000  # GPU clocks: long enough for a missing wait to show


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "branches.kiln"
    tk.build(model(), device="cpu", targets=[find_device(0).target]).save(path)
    return path


@pytest.fixture(scope="module")
def engine(path):
    with tk.load(path, device="cuda") as engine:
        assert {layer["device"] for layer in engine.report["layers"]} == {"cuda"}
        yield engine


@pytest.fixture(scope="module")
def right(path):
    """Asserts that `y` is the model's answer to `x`."""
    reference = tk.load(path, device="cpu")
    return lambda y, x: np.testing.assert_array_equal(y, reference.run(x)["y"], strict=True)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def test_any_batch_from_the_host(engine, right):
    inputs = [images(count, count) for count in (2, 1, 37, 2, 3000, 5)]
    for y, x in [(engine.run(x)["y"], x) for x in inputs]:
        right(y, x)


def test_the_driver_takes_programmatic_edges(engine):
    engine.run(images(2))
    executor = engine.executor
    graph = executor.program.instance(0, ((2, 16, 8, 8),)).graph
    assert graph.early_start == any(kernel.early_start for kernel in executor.plan.kernels)


def test_pytorch_tensors_of_every_kind(engine, right, torch):
    x = images(3)
    plain = torch.from_numpy(x).cuda()
    shifted = torch.empty(x.size + 1, device="cuda")[1:].view_as(plain).copy_(plain)
    strided = plain.contiguous(memory_format=torch.channels_last)
    for tensor in (plain, shifted, strided, plain.clone().requires_grad_()):
        y = engine.run(tensor)["y"]
        shared = torch.from_dlpack(y)
        assert shared.data_ptr() == y.address
        right(shared.cpu().numpy(), x)
        right(torch.as_tensor(y, device="cuda").cpu().numpy(), x)
    out = torch.zeros_like(plain)
    engine.run(plain, out={"y": out})
    right(out.cpu().numpy(), x)


def test_pinned_arrays(engine, right, torch):
    x = torch.from_numpy(images(100)).pin_memory().numpy()
    y = torch.zeros(x.shape).pin_memory().numpy()
    engine.run(x, out={"y": y})
    right(y, x)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_streams_wait_for_each_other(engine, right, torch, elsewhere):
    maker, runner, reader = (torch.cuda.Stream() for _ in range(3))
    source = torch.from_numpy(images(4)).cuda()
    x = torch.zeros_like(source)
    engine.run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(maker):
        torch.cuda._sleep(SPIN)
        y = engine.run(x.copy_(source), stream=runner if elsewhere else None)["y"]
    assert not maker.query()
    with torch.cuda.stream(reader):
        right(torch.from_dlpack(y).cpu().numpy(), images(4))


def test_temporary_inputs_and_queued_results(engine, right, torch):
    source, stream = torch.from_numpy(images(2)).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SPIN)
    results = [engine.run(source + step % 3, stream=stream)["y"] for step in range(20)]
    for step, y in enumerate(results):
        right(y.numpy(), images(2) + step % 3)


def test_capture_into_a_pytorch_graph(engine, right, torch):
    x, y = (torch.zeros(2, 16, 8, 8, device="cuda") for _ in range(2))
    engine.run(x, out={"y": y})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine.run(x, out={"y": y})
    x.copy_(torch.from_numpy(images(2)))
    graph.replay()
    right(y.cpu().numpy(), images(2))


def test_cupy_arrays(engine, right):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(images(3))
        right(cupy.from_dlpack(engine.run(x)["y"]).get(), images(3))
        right(cupy.asarray(engine.run(x)["y"]).get(), images(3))
        right(engine.run(x[::-1])["y"].numpy(), images(3)[::-1])


def test_threads_get_their_own_answers(engine, right, torch):
    def work(seed):
        x = images(1 + seed % 3, seed)
        first = engine.run(x)["y"]
        right(first, x)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.from_numpy(x).cuda()
            for step in range(200):
                assert np.array_equal(engine.run(tensor if step % 2 else x)["y"], first)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_loads_and_closes_leave_no_memory_behind(path, right):
    held = []
    for loads in (5, 25):
        for _ in range(loads):
            with tk.load(path, device="cuda") as engine:
                engine.run(images(300))
        held.append(held_memory(find_device(0)))
    assert held[1] <= held[0] + (8 << 20)


def test_time_and_profile(engine):
    rows = engine.profile({"x": images(8)})
    assert rows and all(row.microseconds > 0 and row.bandwidth_share > 0 for row in rows)
    times = engine.benchmark(images(8), runs=20)
    assert times["runs"] == 20 and times["on_device_ms"]["min"] > 0 and times["host_to_host_ms"]["min"] > 0


def test_running_needs_no_compiler_or_framework(path, right, tmp_path):
    np.save(tmp_path / "x.npy", images(2))
    script = f"""
import sys, numpy, tensorkiln
numpy.save("y.npy", tensorkiln.load({str(path)!r}, device="cuda").run(numpy.load("x.npy"))["y"])
print(sorted({{"torch", "triton", "onnx", "onnx_ir", "onnxruntime"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")
    right(np.load(tmp_path / "y.npy"), images(2))


def test_a_context_of_the_callers_own_is_used(path, right):
    from cuda.bindings import driver as cu

    primary = find_device(0)
    _, context = cu.cuCtxCreate(None, 0, cu.cuDeviceGet(0)[1])
    try:
        device = find_device(0)
        assert device is not primary
        with (
            tk.load(path, device="cuda") as engine,
            Buffer.holding(device, images(2)) as x,
            Stream(device) as stream,
        ):
            y = engine.run(from_pointer(x.address, (2, 16, 8, 8), np.dtype("float32")), stream=stream.handle)[
                "y"
            ]
            y = y.numpy()
    finally:
        cu.cuCtxDestroy(context)
    right(y, images(2))
    assert find_device(0) is primary
