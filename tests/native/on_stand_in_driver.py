"""libkiln's GPU path on the fake driver, beside the Python runtime's.

A process cannot unload a libcuda, so test_gpu_plan.py runs this file in one of its own.
"""

import contextlib
import dataclasses
import itertools
import warnings

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from tensorkiln.engine.cuda_plan import Kernel, Launch, Persistence, Pointer, Task
from tensorkiln.engine.dtypes import STORED_DTYPES
from tensorkiln.engine.encoding import CODINGS, decode
from tensorkiln.engine.sizes import Formula
from tensorkiln.engine.weights import TensorStore
from tensorkiln.runtime import cuda
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.runtime.devices import plan_for
from tests.cuda.test_recurrent import layer
from tests.native.driver_bridge import Bridge
from tests.native.samples import cpu_segment, to_bytes, with_plan
from tests.support import toy_plan
from tests.support.fake_driver import FakeDriver, view
from tests.support.gpu import model_of, noise
from tests.support.libkiln import DEVICE, HOST, Failure, assert_identical
from tests.support.samples import toy_gpu_engine
from tests.support.toy_plan import expected, rows

pytestmark = pytest.mark.heavy
F = np.float32


@pytest.fixture(scope="session")
def bridge(stand_in_driver):
    return Bridge(stand_in_driver)


@pytest.fixture(autouse=True)
def _no_faults(bridge):
    bridge.faults.clear()
    yield
    assert not bridge.faults, bridge.faults[0]


@pytest.fixture
def driver():
    with FakeDriver(toy_plan.load_kernel) as fake:
        yield fake
    assert not fake.leaks()


@pytest.fixture
def context(kiln, driver):
    with kiln.load(to_bytes(toy_gpu_engine()), "cuda") as engine, engine.context() as made:
        yield made


@pytest.fixture
def gpu(driver):
    """Makes buffers that hold arrays, and streams, and frees them."""
    with contextlib.ExitStack() as stack:
        device = cuda.find_device(0)

        def make(array=None):
            if array is None:
                return int(stack.enter_context(Stream(device)).handle)
            return stack.enter_context(cuda.Buffer.holding(device, array)).address

        yield make


def launches_of(driver, run):
    """What `run` gives, and each launch's sizes and arguments. An address is a buffer and an offset."""
    launches, buffers, kernel = [], {}, type(driver)._kernel

    def place(arg, size):
        if size == 128:  # a tensor map starts with its address
            return place(arg % 2**64, 8), arg >> 64
        memory = driver._find(arg) if size == 8 else None
        return (buffers.setdefault(memory.start, len(buffers)), arg - memory.start) if memory else arg

    def recording(function, blocks, threads, shared, table):
        module, sizes, work, limit = driver._functions[int(function)]

        def record(blocks, args):
            places = [place(*pair) for pair in zip(args, sizes, strict=True)]
            launches.append((driver._get(module, "module"), blocks, threads, shared, places))
            work(blocks, args)

        driver._functions[int(function)][2] = record
        try:
            return kernel(driver, function, blocks, threads, shared, table)
        finally:
            driver._functions[int(function)] = [module, sizes, work, limit]

    driver._kernel = recording
    outputs = run()
    graphs = []
    for graph in (each for each in driver.graphs() if each.nodes):
        number = {node: index for index, node in enumerate(sorted(graph.nodes))}
        graphs.append({(number[a], number[b], early) for (a, b), early in graph.edges.items()})
    return outputs, launches, graphs


def compare(kiln, driver, content, feeds):
    """Requires the same launches, graphs and outputs of both runtimes, and gives the outputs and launches."""
    with tk.load(content, "cuda") as python:
        # Given a stream, Python has a buffer for each tensor too. A plain small call packs them into one.
        outputs, *work = launches_of(
            driver, lambda: {k: np.array(v) for k, v in python.run(feeds, stream=0).items()}
        )
    with kiln.load(content, "cuda") as engine, engine.context() as context:
        found, *native_work = launches_of(driver, lambda: context.run(feeds))
        for name, array in outputs.items():
            assert all(
                size in (-1, real) for size, real in zip(context.infer(name), array.shape, strict=True)
            )
    assert native_work == work
    assert_identical(found, outputs)
    return outputs, work[0]


def convolutions(b, x):
    y = b("Relu", b("Conv", x, noise(32, 16, 3, 3) / 12, pads=[1, 1, 1, 1]))
    y = b("Add", b("ConvTranspose", y, noise(32, 16, 1, 1) / 6), x)
    return b("Gemm", b("Flatten", b("GlobalAveragePool", y)), noise(3, 16), transB=1)


def attention(b, ids):
    x = b("LayerNormalization", b("Gather", noise(50, 32), ids), noise(32))
    scores = b("Softmax", b("MatMul", x, b("Transpose", x, perm=[0, 2, 1])))
    return b("MatMul", b("MatMul", scores, x), noise(32, 16))


def detections(b, boxes, scores):
    kept = b("NonMaxSuppression", boxes, scores, [5], [0.5], [0.5])
    return [kept, b("Gather", b("Reshape", boxes, [-1, 4]), b("Gather", kept, 2, axis=1))]


X = noise(5, 16, 4, 4)
BOXES = np.array([[[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]]], F)
MODELS = {
    "fp16": (convolutions, [(X, ("n", 16, "h", "w"))], {"precision": "fp16"}, [[X[:1]], [X[:2, :, :3]]]),
    "int8": (convolutions, [X[:1]], {"precision": "int8", "calibration": X, "max_drop": 1.0}, [[X[:1]]]),
    "bf16": (convolutions, [X[:1]], {"precision": "bf16"}, [[X[:1]]]),
    "fp8": (convolutions, [X[:1]], {"precision": "fp8", "calibration": X, "max_drop": 1.0}, [[X[:1]]]),
    "in parts": (convolutions, [(X, ("n", 16, 4, 4))], {"workspace": 9000}, [[X]]),
    "dynamic length": (
        attention,
        [(np.arange(4)[None], (1, "length"))],
        {},
        [[np.arange(7)[None]], [np.arange(18)[None]]],
    ),
    "lstm": (
        layer("LSTM", 5, direction="bidirectional"),
        [(noise(2, 2, 6), ("steps", "batch", 6))],
        {"precision": "fp16"},
        [[noise(1, 3, 6)], [noise(3, 1, 6)]],
    ),
    "shape as data": (
        lambda b, x, shape: b("Add", b("Reshape", x, shape), b("RandomNormal", shape=[1], seed=1.0)),
        [noise(6), np.array([2, 3])],
        {},
        [[noise(6), np.array([2, 3])], [noise(6), np.array([-1, 1])]],
    ),
    "nms": (
        detections,
        [BOXES, np.zeros((1, 1, 3), F)],
        {},
        [[BOXES, np.array([[[0.9, 0.8, 0.7]]], F)], [BOXES, np.zeros((1, 1, 3), F)]],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_compiled_plans_make_pythons_launches_and_give_its_bits(kiln, name):
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreted_gpu

    function, inputs, options, runs = MODELS[name]
    with interpreted_gpu() as driver, warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
        model = ir.to_proto(model_of(function, *inputs))
        with tk.build(model, device="cuda", tune=False, check=False, strict=True, **options) as built:
            content, tasks = built.to_bytes(), built.data.cuda[0].segments[0].tasks
        for arrays in runs:
            _, launches = compare(kiln, driver, content, {f"x{i}": array for i, array in enumerate(arrays)})
            assert len(launches) > (len(tasks) if name == "in parts" else 1)
    assert not driver.leaks()


def test_tensor_maps_are_pythons_and_follow_an_input_that_moves(kiln):
    from tests.support.native_on_host import native_on_host

    def function(b, x):
        x = b("Cast", x, to=1)
        return b("MatMul", b("Softmax", b("MatMul", x, b("Transpose", x, perm=[0, 2, 1]))), x)

    x = noise(2, 40, 32, dtype="float16")
    model = ir.to_proto(model_of(function, (x, (2, "length", 32))))
    with native_on_host() as driver:
        with tk.build(model, precision="fp16", device="cuda", tune=False, check=False) as built:
            content = built.to_bytes()
        for length in (9, 40):
            outputs, (launch,) = compare(kiln, driver, content, {"x0": x[:, :length].copy()})
            assert any(isinstance(arg, tuple) and isinstance(arg[0], tuple) for arg in launch[-1])
        with (
            kiln.load(content, "cuda") as engine,
            engine.context() as context,
            contextlib.ExitStack() as stack,
        ):
            for sign in (1, -1):
                buffer = stack.enter_context(cuda.Buffer.holding(cuda.find_device(0), sign * x))
                context.set_input("x0", x, buffer.address)
                np.testing.assert_array_equal(context.run({})["y0"], sign * outputs["y0"])


@pytest.mark.parametrize("programmatic", [True, False])
def test_empty_tasks_and_early_edges(kiln, driver, programmatic):
    driver.programmatic_edges = programmatic
    for x in (rows(3), rows(0)):
        outputs, _ = compare(kiln, driver, to_bytes(toy_gpu_engine()), {"x": x})
        np.testing.assert_array_equal(outputs["y"], expected(x))


def test_cpu_segments_run_between_gpu_segments(kiln, driver):
    store = TensorStore()
    segments = (
        toy_plan.diamond(store, "x", "a"),
        cpu_segment(store, "a", "b"),
        toy_plan.diamond(store, "b", "y"),
    )
    with kiln.load(to_bytes(with_plan(segments, store)), "cuda") as engine:
        np.testing.assert_array_equal(engine.run({"x": rows(3)})["y"], expected(-expected(rows(3))))


def idle_kernel(image, name):
    return [8], lambda blocks, args: None


def test_formulas_alternatives_and_persistent_grids(kiln):
    """Each task's grid is a formula. Those with a negative operand show how division rounds."""
    store, pairs = TensorStore(), [("n", 2), (-7, "n"), ("n", -2), ("n", 0), (-(2**40), -1)]
    operators = ["+", "*", "//", "%", "min", "max", "<=", "=="]
    grids = [Formula("%", (Formula(op, pair), 1000)) for op in operators for pair in pairs]
    choices = [(Launch(0, grid, (Pointer(1),)),) for grid in grids]
    choices += [(Launch(0, 10**6, (Pointer(3),), persistence=Persistence(2, step)),) for step in (0, 5, 999)]
    choices += [(Launch(0, 1, (Pointer(4),), when=Formula("==", ("n", 3))), Launch(0, 2, (Pointer(5),)))]
    tasks = tuple(Task((), launches, (index - 1,) * (index > 0)) for index, launches in enumerate(choices))
    segment = dataclasses.replace(toy_plan.diamond(store), tasks=tasks)
    content = to_bytes(with_plan([segment], store, kernels=(Kernel("idle", b"idle", 64, 16),)))
    with FakeDriver(idle_kernel) as driver:
        for count in (3, 4):
            assert len(compare(kiln, driver, content, {"x": rows(count)})[1]) > 25


def test_every_recipe_puts_numpys_bytes_on_the_gpu(kiln):
    store, random = TensorStore(), np.random.default_rng(0)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    middles = (halves[:0x7BFF].astype(np.float64) + halves[1:0x7C00]) / 2
    weights = [store.add(halves).then("cast", dtype="float32")]
    for values in (middles, np.nextafter(middles, 0), -np.nextafter(middles, 1e9), np.array([65520, 1e300])):
        weights += [store.add(values).then("cast", dtype="float16")]
    for source, target in itertools.product(sorted(STORED_DTYPES), repeat=2):
        weights += [store.add((random.random(9) * 100 * (np.arange(9) > 1)).astype(source.value))]
        weights[-1] = weights[-1].then("cast", dtype=target.value)
    weights += [
        store.add(np.array([-(2**62) + 1, -1, 2**53 + 1])).then("cast", dtype=t) for t in ("float32", "uint8")
    ]
    for dtype, (bits, _) in CODINGS.items():
        patterns = np.arange(2**bits.bits).astype(bits)
        weights += [
            store.add(patterns[~np.isnan(decode(patterns, dtype)[: patterns.size])]).then(
                "decode", dtype=dtype
            )
        ]
    levels, table = (
        store.add(random.random((3, 7, 5), np.float32)),
        random.integers(0, 9, (3, 2, 3), np.uint8),
    )
    weights += [
        levels.then(kind, 1, 4, 2, table=store.add(table).source) for kind in ("subtract", "multiply")
    ]
    for dtype in ["int8", "uint8", "float16", "float32", "int64"] * 20:
        weight = store.add(
            (random.random(random.integers(1, 5, random.integers(0, 5))) * np.array(99)).astype(dtype)
        )
        for kind in random.choice(["transpose", "pad", "crop", "flip", "reshape", "toggle_sign"], 4):
            shape = np.array(weight.resolve(store).shape, int)
            numbers = {
                "transpose": random.permutation(len(shape)) - len(shape) * random.integers(2),
                "pad": shape + random.integers(0, 3, len(shape)),
                "crop": random.integers(0, 9, len(shape)),
                "flip": random.permutation(len(shape))[:2],
                "reshape": [1, -1, *shape[shape > 0][:1]],
            }
            if kind in numbers or "int8" in dtype:
                weight = weight.then(str(kind), *numbers.get(kind, ()))
        weights.append(weight)
    weights.append(dataclasses.replace(levels, rest=(levels.then("crop", 2, 7, 5), levels.then("flip", 1))))
    tasks = tuple(Task((), (Launch(0, i + 1, (Pointer(2 + i),)),), ()) for i in range(len(weights)))
    segment = dataclasses.replace(toy_plan.diamond(store), constants=tuple(weights), tasks=tasks)
    with np.errstate(over="ignore"):
        arrays, seen = [weight.resolve(store) for weight in weights], {}

    def look(blocks, args):
        seen[blocks - 1] = view(args[0], arrays[blocks - 1].nbytes, np.uint8).tobytes()

    with (
        FakeDriver(lambda *_: ([8], look)),
        kiln.load(to_bytes(with_plan([segment], store)), "cuda") as engine,
    ):
        engine.run({"x": rows(1)})
    assert [weights[i] for i, array in enumerate(arrays) if seen[i] != array.tobytes()] == []


def test_device_memory_is_used_in_place_and_a_steady_loop_only_replays(driver, context, gpu):
    x, stream = rows(3), gpu()
    results = gpu(np.zeros_like(x)), gpu(np.zeros_like(x))
    context.set_input("x", x, gpu(x))
    for result in results:
        context.set_output("y", result, x.nbytes)
        context.enqueue(stream)
    driver.calls.clear()
    context.enqueue(stream)
    waits, bounds = ["cuStreamIsCapturing", "cuStreamWaitEvent"], ["cuCtxPushCurrent", "cuCtxPopCurrent"]
    assert driver.calls == dict.fromkeys([*bounds, *waits, "cuGraphLaunch", "cuEventRecord"], 1)
    assert len(driver.graphs()) == 1 and not view(results[0], x.shape, F).any()
    driver.cuStreamSynchronize(stream)
    for result in results:
        np.testing.assert_array_equal(view(result, x.shape, F), expected(x))


@pytest.mark.parametrize(("x_offset", "y_offset"), [(4, 256), (0, 260), (0, 0), (0, 16)])
def test_misaligned_and_overlapping_tensors_are_staged(context, gpu, x_offset, y_offset):
    x, start = rows(3), gpu(np.zeros(128, F))
    view(start + x_offset, x.shape, F)[:] = x
    context.set_input("x", x, start + x_offset)
    context.set_output("y", start + y_offset, x.nbytes)
    np.testing.assert_array_equal(context.run()["y"], expected(x))


def test_a_context_can_keep_an_output_on_the_gpu(context):
    context.set_output("y", None, 0, DEVICE)
    np.testing.assert_array_equal(context.run({"x": rows(2)})["y"], expected(rows(2)))
    kept = context.describe("y")
    assert kept.memory == DEVICE
    context.set_input("x", rows(2), kept.data)
    with pytest.raises(Failure, match="an output that this context keeps"):
        context.run()


def test_runs_in_two_streams_take_turns_and_contexts_do_not(kiln, driver, gpu):
    with (
        kiln.load(to_bytes(toy_gpu_engine()), "cuda") as engine,
        engine.context() as a,
        engine.context() as b,
    ):
        results = []
        for seed, context in enumerate((a, b, a)):
            results.append(gpu(np.zeros((3, 4), F)))
            context.set_input("x", rows(3), gpu(rows(3, seed)))
            context.set_output("y", results[-1], 48)
            context.enqueue(stream := gpu())
        driver.cuStreamSynchronize(stream)
        assert [view(result, 12, F).any() for result in results] == [True, False, True]
    np.testing.assert_array_equal(view(results[1], (3, 4), F), expected(rows(3, 1)))


def test_shapes_come_and_go_with_a_bounded_number_of_graphs(driver, context):
    for count in (*range(1, 20), *range(60, 0, -1), 7):
        np.testing.assert_array_equal(context.run({"x": rows(count)})["y"], expected(rows(count)))
    assert len(driver.graphs()) == 32


def test_a_run_can_be_captured_and_its_memory_outlives_growth(driver, context, gpu):
    x, stream = rows(3), gpu()
    context.set_input("x", x, gpu(x))
    context.set_output("y", result := gpu(np.zeros((99, 4), F)), 99 * 16)
    context.run()
    driver.captured[stream] = []
    context.enqueue(stream)
    context.set_input("x", x)
    with pytest.raises(Failure, match="cannot be captured"):
        context.enqueue(stream)
    actions, held = driver.captured.pop(stream), set(driver.memory)
    context.run({"x": rows(99, 1)})
    assert len(actions) == 4 and held <= set(driver.memory)
    for action in actions:
        action()
    np.testing.assert_array_equal(view(result, x.shape, F), expected(x))


def test_unusable_addresses_and_shapes_are_refused(driver, context, gpu):
    x = rows(3)
    for address, memory, words in (
        (x.ctypes.data, DEVICE, "it is a host pointer"),
        (gpu(x), HOST, "was given as the host's"),
        (gpu(x[:2]), DEVICE, "holds 32 bytes"),
    ):
        with pytest.raises(Failure, match=f"^INPUT: .*{words}"):
            context.set_input("x", x, address, memory)
    context.set_output("y", gpu(x[:1]), 999)
    with pytest.raises(Failure, match="output 'y' holds 16 bytes"):
        context.run({"x": x})
    context.set_input("x", np.empty((5_000_001, 4), F))
    with pytest.raises(Failure, match="At most five million rows fit"):
        context.run()
    context.set_output("y", None, 0, HOST)
    driver.capacity = 100_000
    with pytest.raises(Failure, match=r"^OUT_OF_MEMORY: .*the activations at 'x' \(2000, 4\)"):
        context.run({"x": rows(2000)})
    driver.allocating_device = 1
    with pytest.raises(Failure, match="is on GPU 1, but the engine is on GPU 0"):
        context.set_input("x", x, gpu(x))


@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_120"])
def test_the_same_plan_is_chosen_as_in_python(kiln, driver, card):
    data, driver.target = toy_gpu_engine(), card
    for targets, version in itertools.product(
        (["sm_70", "sm_80", "sm_86"], ["sm_80", "ptx"], ["sm_90"], []), (13, 14)
    ):
        plans = tuple(
            dataclasses.replace(
                data.cuda[0],
                target=target,
                cuda_version=version,
                kernels=tuple(Kernel(kernel.name, target.encode(), 128, 0) for kernel in toy_plan.KERNELS),
            )
            for target in targets
        )
        content, chosen = to_bytes(dataclasses.replace(data, cuda=plans)), plan_for(card, plans, 13)
        with kiln.load(content, "auto") as engine:
            loaded = {state.decode() for kind, state in driver.objects.values() if kind == "module"}
            assert (engine.device, loaded) == (("cuda:0", {chosen.target}) if chosen else ("cpu", set()))
            assert [f"--target {card}" in text for text in engine.warnings] == [True] * (chosen is None)


def test_a_missing_card_is_named(kiln, driver):
    with pytest.raises(Failure, match=r"^DEVICE: There is no GPU with index 3"):
        kiln.load(to_bytes(toy_gpu_engine()), "cuda:3")


def test_any_call_may_fail_without_a_leak_or_a_wrong_answer(kiln, driver):
    content, failures = to_bytes(toy_gpu_engine()), 0
    for only in ("cuDevice", "cuModule", "cuFunc", "cuMem", "cuStream", "cuEvent", "cuGraph", "cuPointer"):
        for nth in itertools.count(1):
            driver.fail(nth, "UNKNOWN", only)
            try:
                with kiln.load(content, "cuda") as engine, engine.context() as context:
                    for x in (rows(2), rows(40)):
                        try:
                            y = context.run({"x": x})["y"]
                        except Failure:
                            y, failures = context.run({"x": x})["y"], failures + 1
                        np.testing.assert_array_equal(y, expected(x))
            except Failure as failure:
                assert "CUDA_ERROR_UNKNOWN" in str(failure)
            assert not driver.leaks() and not driver.context_depth
            if not driver.disarm():
                break
    assert failures > 30
