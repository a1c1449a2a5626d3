"""The GPU runtime, against the stand-in driver."""

import ctypes
import gc
import itertools
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from tensorkiln.engine.cuda_plan import CpuSegment
from tensorkiln.engine.errors import DeviceError, InputError, KilnError, OptionError, OutOfMemoryError
from tensorkiln.engine.weights import TensorStore
from tensorkiln.runtime.cuda import (
    Buffer,
    CudaExecutor,
    DeviceArray,
    Function,
    Graph,
    Node,
    as_device_array,
    dlpack,
    fast_path,
    find_device,
    host_copy,
    staging,
)
from tensorkiln.runtime.cuda.memory import locate
from tests.support import toy_plan
from tests.support.fake_driver import view
from tests.support.toy_plan import diamond_plan, expected, rows

assert_equal = np.testing.assert_array_equal


@pytest.fixture
def executor(driver, monkeypatch):
    """Takes GPU tensors as an engine hands them over, already converted."""
    executor = CudaExecutor(*diamond_plan(), find_device(0))
    run = executor.run

    def converting(feeds, **options):
        converted = {name: as_device_array(x, options.get("stream")) or x for name, x in feeds.items()}
        return run(converted, **options)

    monkeypatch.setattr(executor, "run", converting)
    yield executor
    executor.close()


class Foreign:
    """Another library's array, with __cuda_array_interface__ alone."""

    def __init__(self, array, offset=0, **changes):
        self.buffer = Buffer(find_device(0), array.nbytes + offset)
        self.buffer.upload(array, offset)
        self.host = view(self.buffer.address + offset, array.shape, array.dtype)
        data = (self.buffer.address + offset, False)
        described = {"version": 3, "shape": array.shape, "typestr": array.dtype.str, "data": data}
        self.__cuda_array_interface__ = described | changes


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_batch_gives_the_right_rows_and_earlier_results_stay(executor):
    inputs = [rows(count, count) for count in (3, 1, 70, 0, 3, 200)]
    results = [executor.run({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert isinstance(y, np.ndarray)
        assert_equal(y, expected(x), strict=True)
    assert executor.arena_bytes == 3 * 3328


def test_a_steady_loop_only_copies_and_replays(driver, executor):
    executor.run({"x": rows(3)})
    executor.run({"x": rows(3)})
    driver.calls.clear()
    executor.run({"x": rows(3)})
    assert driver.calls["cuGraphLaunch"] == 1
    assert not [name for name in driver.calls if "Alloc" in name or "Params" in name or "Instantiate" in name]


def test_branches_are_independent_and_early_kernels_get_programmatic_edges(driver, executor):
    executor.run({"x": rows(2)})
    (graph,) = driver.graphs()
    first, second, double, join = sorted(graph.nodes)
    early = driver.version >= 12030
    assert graph.edges == {(first, second): False, (second, join): early, (double, join): early}


def test_plain_edges_serve_when_the_driver_refuses_programmatic_ones(driver, executor):
    driver.programmatic_edges = False
    assert_equal(executor.run({"x": rows(2)})["y"], expected(rows(2)))
    assert list(driver.graphs()[0].edges.values()) == [False] * 3


def test_the_number_of_graphs_is_bounded(driver, executor):
    for count in range(100, 0, -1):
        assert_equal(executor.run({"x": rows(count)})["y"], expected(rows(count)))
    assert len(driver.graphs()) == 32


def test_the_first_launch_whose_condition_holds_does_the_work(driver):
    plan, store = diamond_plan()
    small = replace(toy_plan.task("a", 0, (0, 2, 1)).launches[0], when=toy_plan.Formula("<=", ("n", 2)))
    task = toy_plan.task("a", 1, (0, 0, 1))
    segment = replace(plan.segments[0], tasks=(replace(task, launches=(small, *task.launches)),))
    executor = CudaExecutor(replace(plan, segments=(segment,)), store, find_device(0))
    assert_equal(executor.run({"x": rows(2)})["y"], rows(2) * toy_plan.SCALE)
    assert_equal(executor.run({"x": rows(3)})["y"], rows(3) * 2)


@pytest.mark.parametrize("count", [1000, 5000, 20_001])
def test_large_arrays_pass_through_a_bounded_window(driver, executor, monkeypatch, count):
    monkeypatch.setattr(host_copy, "_WAKING", 1 << 11)
    monkeypatch.setattr(host_copy, "_QUEUING", 1 << 9)
    monkeypatch.setattr(fast_path, "MOST_BYTES", 0)
    monkeypatch.setattr(staging, "_WINDOW", 1 << 16)
    x = rows(count)[::-1]
    assert_equal(executor.run({"x": x})["y"], expected(x))
    assert sum(each.nbytes for each in driver.memory.values() if each.on_host) == 1 << 16


def test_small_calls_share_a_lanes_buffers_and_keep_their_results(driver, executor):
    inputs = [rows(3), rows(0), rows(30_001), rows(6)[::2], rows(3, 1), rows(2000)]
    for x, y in zip(inputs, [executor.run({"x": x})["y"] for x in inputs], strict=True):
        assert_equal(y, expected(x), strict=True)
    assert driver.leaks()["pinned"] == 1
    executor.run({"x": rows(3)})
    driver.calls.clear()
    executor.run({"x": rows(3)})
    assert {name for name in driver.calls if "Mem" in name or "Wait" in name} == {"cuMemcpyHtoDAsync"}


def test_a_large_result_is_reused_only_when_its_last_view_is_gone(executor):
    first = executor.run({"x": rows(1 << 17)})["y"]
    address, kept = first.ctypes.data, first[5:].T
    del first
    second = executor.run({"x": rows(1 << 17, 1)})["y"]
    assert_equal(kept, expected(rows(1 << 17))[5:].T)
    del kept
    third = executor.run({"x": rows(1 << 17, 2)})["y"]
    assert second.ctypes.data != address == third.ctypes.data and third.flags.writeable


INTEGRATED = pytest.mark.parametrize("driver", ["sm_87"], indirect=True)
EITHER_MEMORY = pytest.mark.parametrize("driver", ["sm_90", "sm_87"], indirect=True)


@INTEGRATED
def test_an_integrated_gpu_makes_no_transfer_for_a_call_from_the_host(driver, executor):
    driver.calls.clear()
    inputs = [rows(3), rows(0), rows(1 << 18), rows(6)[::2], rows(3, 1)]
    for x, y in zip(inputs, [executor.run({"x": x})["y"] for x in inputs], strict=True):
        assert_equal(y, expected(x), strict=True)
    assert not [name for name in driver.calls if "Memcpy" in name]
    on_device = executor.run({"x": Foreign(rows(3))})["y"]
    assert not locate(on_device.address).on_host
    assert_equal(on_device.numpy(), expected(rows(3)))


@INTEGRATED
@pytest.mark.parametrize(("offset", "step", "blocks"), [(0, 1, 1), (4, 1, 2), (0, 2, 2)])
def test_an_integrated_gpu_reads_a_dense_aligned_pinned_input_in_place(
    driver, executor, offset, step, blocks
):
    with staging.Pinned(find_device(0), 1 << 20) as pinned:
        x = view(pinned.address + offset, (1 << 15, 4), np.float32)[::step]
        x[:] = rows(len(x))
        assert_equal(executor.run({"x": x})["y"], expected(x))
        assert driver.leaks()["pinned"] == 1 + blocks


def test_pinned_arrays_are_not_staged(driver, executor):
    with staging.Pinned(find_device(0), 1 << 20) as pinned:
        x, y = view(pinned.address, (2, 1 << 15, 4), np.float32)
        x[:] = rows(len(x))
        assert executor.run({"x": x}, out={"y": y})["y"] is y
        assert_equal(y, expected(x))
        assert driver.leaks()["pinned"] == 1


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"x": np.zeros((2, 5), np.float32)}, r"\(2, 5\).*\(2, 4\)"),
        ({"x": np.zeros(4, np.float32)}, "2 dimensions"),
        ({"x": np.zeros((2, 4), np.int32)}, "int32.*float32"),
        ({"x": np.broadcast_to(np.float32(0), (6_000_000, 4))}, "five million"),
        ({}, "'x' is missing"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(executor, feeds, words):
    with pytest.raises(InputError, match=words):
        executor.run(feeds)
    assert_equal(executor.run({"x": rows(1)})["y"], expected(rows(1)))


def test_device_memory_is_used_in_place(driver, executor):
    x, y = Foreign(rows(5)), Foreign(rows(5, 1))
    executor.run({"x": x}, out={"y": y})
    driver.calls.clear()
    result = executor.run({"x": x}, out={"y": y})["y"]
    assert not [
        name for name in driver.calls if "Memcpy" in name.title() or "Params" in name or "Sync" in name
    ]
    assert result.address == y.buffer.address
    assert_equal(result.numpy(), expected(rows(5)))


def test_a_misaligned_output_is_staged_though_the_inputs_fit(driver, executor):
    x, y = as_device_array(Foreign(rows(5))), Foreign(rows(5, 1), offset=8)
    assert_equal(executor.run({"x": x}, out={"y": as_device_array(y)})["y"].numpy(), expected(rows(5)))
    assert any("MemcpyDtoD" in name for name in driver.calls)


def test_misaligned_and_overlapping_tensors_are_staged(executor):
    x, y = Foreign(rows(5), offset=4), Foreign(rows(5, 1), offset=8)
    assert_equal(executor.run({"x": x}, out={"y": y})["y"].numpy(), expected(rows(5)))
    assert_equal(y.host, expected(rows(5)))
    both = Foreign(rows(5))
    assert_equal(executor.run({"x": both}, out={"y": both})["y"].numpy(), expected(rows(5)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"strides": (4, 20)}, "not dense"),
        ({"shape": (50, 4)}, "holds 80 bytes.*takes 800"),
        ({"data": (ctypes.addressof(ctypes.c_int()), False)}, "not in GPU memory"),
        ({"typestr": ">f4"}, "not supported"),
        ({"mask": 1}, "mask"),
    ],
)
def test_unusable_device_tensors_are_refused(executor, changes, words):
    with pytest.raises(InputError, match=words):
        executor.run({"x": Foreign(rows(5), **changes)})


def test_unusable_outputs_and_streams_are_refused(executor):
    for out, words in [
        ({"y": Foreign(rows(4))}, r"\(4, 4\).*\(5, 4\)"),
        ({"y": np.zeros((4, 5), np.float32).T}, "strided"),
        ({"z": rows(5)}, "no output 'z'"),
        ({"y": [1]}, "list"),
    ]:
        with pytest.raises(InputError, match=words):
            executor.run({"x": rows(5)}, out=out)
    for stream in ("main", 7, -1):
        with pytest.raises(OptionError, match="not a CUDA stream"):
            executor.run({"x": rows(5)}, stream=stream)


def test_a_call_waits_for_the_stream_that_makes_its_input(driver, executor, streams):
    x = Foreign(rows(5, 1), stream=streams[0])
    driver.enqueue(streams[0], lambda: np.copyto(x.host, rows(5)))
    assert_equal(executor.run({"x": x}, stream=streams[1])["y"].numpy(), expected(rows(5)))


def test_calls_in_different_streams_take_turns_with_the_arena(driver, executor, streams):
    first = executor.run({"x": Foreign(rows(5))}, stream=streams[0])["y"]
    second = executor.run({"x": Foreign(rows(5, 1))}, stream=streams[1])["y"]
    assert_equal(second.numpy(), expected(rows(5, 1)))
    assert_equal(view(first.address, (5, 4), np.float32), expected(rows(5)))


def test_a_temporary_input_lives_until_the_gpu_has_read_it(executor):
    x = Foreign(rows(5))
    alive = weakref.ref(x)
    y = executor.run({"x": x})["y"]
    del x
    assert alive() is not None
    assert_equal(y.numpy(), expected(rows(5)))
    executor.run({"x": rows(1)})
    assert alive() is None


def test_an_output_is_not_reused_while_another_stream_may_read_it(driver, executor, streams):
    seen = []
    for seed in range(20):
        y = executor.run({"x": Foreign(rows(5, seed))}, stream=streams[0])["y"]
        address = dlpack.describe(y.__dlpack__(stream=streams[1])).address
        driver.enqueue(streams[1], lambda at=address: seen.append(view(at, (5, 4), np.float32).copy()))
    find_device(0).synchronize()
    assert_equal(seen, [expected(rows(5, seed)) for seed in range(20)])


def test_memory_stays_flat_over_many_calls(driver, executor):
    x = Foreign(rows(5))
    counts = []
    for _ in range(2):
        for _ in range(150):
            executor.run({"x": x})
        counts.append(driver.leaks())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_describes_the_array_and_keeps_it_alive(executor, max_version):
    y = executor.run({"x": Foreign(rows(5))})["y"]
    capsule, address, alive = y.__dlpack__(max_version=max_version), y.address, weakref.ref(y)
    del y
    tensor, _ = dlpack._open(capsule)
    assert (tensor.data, tensor.device_type, tensor.device_id) == (address, 2, 0)
    assert (dlpack.describe(capsule).shape, dlpack.describe(capsule).dtype) == ((5, 4), "float32")
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize("count", [0, 5])
def test_outputs_feed_later_calls_by_either_protocol(executor, streams, count):
    y = executor.run({"x": Foreign(rows(count))}, stream=streams[0])["y"]
    assert isinstance(as_device_array(OnlyDlpack(y)), DeviceArray)
    described = types.SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__)
    for again in (described, y, OnlyDlpack(y)):
        assert_equal(executor.run({"x": again}, stream=streams[1])["y"], expected(expected(rows(count))))


def test_outputs_outlive_the_engine(executor):
    y = executor.run({"x": Foreign(rows(5))})["y"]
    executor.close()
    assert_equal(y.numpy(), expected(rows(5)))
    with pytest.raises(DeviceError, match="closed"):
        executor.run({"x": rows(1)})


def test_a_call_can_be_captured_into_the_callers_graph(driver, executor, streams):
    x, y = Foreign(rows(5, 1)), Foreign(rows(5, 2))
    executor.run({"x": x}, out={"y": y})["y"].numpy()
    driver.captured[streams[0]] = []
    executor.run({"x": x}, out={"y": y}, stream=streams[0])
    with pytest.raises(InputError, match="cannot be captured"):
        executor.run({"x": rows(5)}, stream=streams[0])
    actions = driver.captured.pop(streams[0])
    executor.run({"x": rows(500)})  # the arena grows, and the captured one must stay
    x.host[:] = rows(5)
    for action in actions:
        action()
    assert_equal(y.host, expected(rows(5)))


def test_threads_get_their_own_answers(executor):
    def work(seed):
        for step in range(25):
            x = rows(1 + (seed + step) % 7, seed)
            assert_equal(executor.run({"x": Foreign(x) if step % 2 else x})["y"], expected(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def mixed_plan():
    """GPU, then Neg on the CPU, then GPU. The outputs come from the input and from each segment."""
    onnx = pytest.importorskip("onnx")  # the slim runtime lacks it
    import onnx_ir as ir

    from tensorkiln.backends.cpu import lower

    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n, 4] y) => (float[n, 4] z) { z = Neg(y) }'
    store = TensorStore()
    middle = CpuSegment(("y",), ("z",), lower(ir.from_proto(onnx.parser.parse_model(text)), store))
    segments = [toy_plan.diamond(store), middle, toy_plan.diamond(store, "z", "w")]
    return toy_plan.plan_of(segments, ("w", "x", "z", "y")), store


@EITHER_MEMORY
@pytest.mark.parametrize("on_device", [False, True])
def test_cpu_segments_run_between_gpu_segments(driver, on_device):
    executor = CudaExecutor(*mixed_plan(), find_device(0))
    x = rows(6)
    given = Foreign(x) if on_device else x
    results = executor.run({"x": given})
    wanted = {"w": expected(-expected(x)), "x": x.copy(), "z": -expected(x), "y": expected(x)}
    (given.host if on_device else x)[:] = 0
    assert list(results) == list(wanted)
    for name, value in wanted.items():
        assert isinstance(results[name], DeviceArray) == on_device
        assert_equal(results[name], value)
    assert [row.device for row in executor.profile({"x": x}, repeats=1)] == 4 * ["cuda"] + ["cpu"] + 4 * [
        "cuda"
    ]


@EITHER_MEMORY
def test_time_and_profile(executor):
    assert executor.samples({"x": rows(8)}, repeats=3) == pytest.approx([40] * 3)
    profile = executor.profile({"x": rows(8)}, repeats=2)
    assert [row.layers[0] for row in profile] == ["first", "second", "double", "join"]
    assert [row.microseconds for row in profile] == pytest.approx([10] * 4)
    assert profile[0].bandwidth_share == pytest.approx(128 / 10 / 3.2e6)
    assert profile[0].roofline_ratio == pytest.approx(10 / (128 / 3.2e6))
    assert profile[0].arithmetic_share == pytest.approx(32 / 10 / (132 * 128 * 2000))


def test_the_low_level_runs_and_times_a_graph(driver):
    device = find_device(0)
    with (
        Buffer.holding(device, rows(3)) as x,
        Buffer(device, 48) as y,
        Function(device, toy_plan.KERNELS[1]) as add,
        Graph(device, [Node(add, 3, [x.address, x.address, y.address, 3, 0])]) as graph,
    ):
        y.fill(1)
        assert_equal(y.download(48, np.uint8), 1)
        graph.run()
        assert_equal(y.download((3, 4), np.float32), rows(3) * 2)
        assert graph.time() == pytest.approx(10)
        with pytest.raises(DeviceError, match="outside"):
            y.upload(rows(4))


def test_memory_is_checked_before_it_is_taken(driver, executor, monkeypatch):
    monkeypatch.setattr(fast_path, "MOST_BYTES", 0)
    driver.capacity = 1 << 20
    with pytest.raises(OutOfMemoryError, match=r"960,000 are needed for the activations .*'first'"):
        executor.run({"x": rows(20_000)})
    assert_equal(executor.run({"x": rows(10_000)})["y"], expected(rows(10_000)))


def test_a_gpu_that_shares_the_hosts_memory_is_held_to_what_the_host_has(driver, monkeypatch):
    monkeypatch.setattr(find_device(0), "integrated", True)
    monkeypatch.setattr("tensorkiln.runtime.cuda.device.available_host_memory", lambda: 1000)
    with pytest.raises(OutOfMemoryError, match="1,000 bytes free"):
        Buffer(find_device(0), 1001)


def test_a_missing_card_is_named(driver):
    with pytest.raises(DeviceError, match="index 3"):
        find_device(3)


def test_an_engine_that_is_dropped_frees_everything(driver):
    for _ in range(20):
        CudaExecutor(*diamond_plan(), find_device(0)).run({"x": Foreign(rows(2))})
    gc.collect()
    assert not driver.leaks()


@pytest.mark.parametrize(("status", "only"), [("UNKNOWN", ""), ("OUT_OF_MEMORY", "Alloc")])
def test_any_call_may_fail_without_a_leak_or_a_wrong_answer(driver, status, only):
    plan, store = diamond_plan()
    x, aligned = Foreign(rows(5), offset=4), Foreign(rows(5))
    device, baseline = find_device(0), driver.leaks()
    for nth in itertools.count(1):
        executor = None
        driver.fail(nth, status, only)
        try:
            executor = CudaExecutor(plan, store, device)
            assert_equal(executor.run({"x": rows(3)})["y"], expected(rows(3)))
            assert_equal(executor.run({"x": x})["y"].numpy(), expected(rows(5)))
            assert_equal(executor.run({"x": rows(5, 1)})["y"], expected(rows(5, 1)))
            assert_equal(executor.run({"x": as_device_array(aligned)})["y"].numpy(), expected(rows(5)))
            executor.samples({"x": rows(40)}, repeats=1, warmup=0)
            executor.profile({"x": rows(40)}, repeats=1)
        except KilnError as error:
            assert status in str(error)
        fired = driver.disarm()
        if executor:
            assert_equal(executor.run({"x": rows(5, 2)})["y"], expected(rows(5, 2)))
            executor.close()
        assert (driver.leaks(), driver.context_depth) == (baseline, 0), nth
        if not fired:
            break
    assert nth > 5
