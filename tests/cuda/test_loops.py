"""Loop and Scan, whose bodies run inside one kernel."""

import numpy as np
import onnx_ir as ir
import pytest

from tensorkiln import graph
from tensorkiln.backends.cuda.ir.loops import Loop
from tensorkiln.backends.cuda.kernels.families import candidates
from tensorkiln.backends.cuda.pipeline import steps_of
from tensorkiln.backends.cuda.targets import find_target
from tensorkiln.engine.errors import BuildError
from tests.support.gpu import (
    assert_same,
    model_of,
    noise,
    on_onnx_runtime,
    plan_for,
    requantized,
    run,
    running,
)

LOOP_INPUTS = (np.array(0), np.array(True))
SM_90 = find_target("sm_90")


def body_of(name, function, *examples):
    """The graph of `function(builder, *inputs)`. An input is an array, or (array, shape with names)."""
    b, inputs = graph.Builder(name), []
    for number, given in enumerate(examples):
        array, shape = given if isinstance(given, tuple) else (given, given.shape)
        inputs.append(graph.make_input(f"{name}{number}", shape, ir.DataType.from_numpy(array.dtype)))
    outputs = [b("Identity", value) for value in function(b, *inputs)]
    return ir.Graph(inputs, outputs, nodes=b.nodes, name=name)


def looped(b, limit, condition, state, function, stacked=0, name="body"):
    """`state` has pairs of a value and an example of it."""
    body = body_of(name, function, *LOOP_INPUTS, *(example for _, example in state))
    return b.several(len(state) + stacked, "Loop", limit, condition, *(x for x, _ in state), body=body)


def checked(model, *calls, tolerance=2e-5):
    """Returns the plan."""
    with running(graph.clean(model.clone())) as call:
        for arrays in calls:
            assert_same(call(*arrays), on_onnx_runtime(model, *arrays), tolerance)
        return call.plan


def attending(rows, width):
    """A Scan with a GEMM, a softmax, and a product that does not depend on the iteration."""

    def function(b, h, x, w):
        def step(b, h, row):
            h = b("Softmax", b("Add", b("MatMul", h, b("MatMul", w, w)), row))
            return h, b("ReduceMax", h, [1])

        body = body_of("body", step, noise(rows, width), noise(rows, width))
        ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
        return b.several(2, "Scan", h, x, body=body, num_scan_inputs=1, **ways)

    arrays = [[noise(rows, width), noise(rows, steps, width), noise(width, width) / 8] for steps in (1, 4, 7)]
    return model_of(function, arrays[0][0], (arrays[0][1], (rows, "steps", width)), arrays[0][2]), arrays


def test_a_scan_is_one_kernel_and_what_does_not_vary_runs_ahead_of_it(gpu):
    model, calls = attending(3, 5)
    (segment,) = checked(model, *calls[:2]).segments
    tactics = [task.launches[0].tactic.split()[0] for task in segment.tasks]
    assert (tactics.count("loop"), tactics.count("triton")) == (1, 1)


@pytest.mark.gpu
def test_a_scan_with_more_blocks_than_the_gpu_holds():
    model, calls = attending(9000, 200)
    checked(model, *calls, tolerance=2e-4)


def halving(b, i, going, x):
    x = b("Mul", x, 0.5)
    return b("Greater", b("ReduceMax", x, keepdims=0), 1.0), x, b("Add", x, b("Cast", i, to=1))


@pytest.mark.parametrize("limit", [None, 100])
def test_a_loop_stops_when_its_condition_fails(gpu, limit):
    def function(b, x, going):
        outputs = looped(b, limit, going, [(x, noise(3))], halving, 1)
        return outputs if limit else outputs[0]

    x = np.float32([1, 20, 3])
    calls = [(x, np.array(True)), (x / 30, np.array(True)), (x * 2, np.array(True))]
    model = model_of(function, *calls[0])
    checked(model, *calls)
    assert_same(run(graph.clean(model), x, np.array(False))[:1], [x])


def test_a_loop_with_no_limit_cannot_stack_its_results(interpreter):
    model = model_of(lambda b, x: looped(b, None, np.array(True), [(x, noise(3))], halving, 1), noise(3))
    with pytest.raises(BuildError, match="no limit to its number of iterations"):
        plan_for(graph.clean(model))


@pytest.mark.parametrize("stacks", [False, True])
def test_the_number_of_iterations_may_be_data(gpu, stacks):
    def function(b, x, table, trips):
        def step(b, i, going, first, second):
            return going, second, b("Add", first, b("Gather", table, i)), first

        return looped(b, trips, None, [(x, noise(4)), (b("Neg", x), noise(4))], step, 1)[: 2 + stacks]

    calls = [(noise(4), noise(6, 4), np.array(trips)) for trips in (5, 2, 1)]
    assert len(checked(model_of(function, *calls[0]), *calls).segments) == 1 + stacks


def test_loops_nest_and_hold_branches_and_scatters(gpu):
    def function(b, x, trips):
        def inner(b, j, going, y):
            place = b("Reshape", j, [1, 1])
            return going, b("ScatterND", y, place, b("ReduceSum", y))

        def outer(b, i, going, y):
            (y,) = looped(b, i, None, [(y, noise(4))], inner, name="inner")
            then, otherwise = (body_of(op, lambda b, op=op: [b(op, y)]) for op in ("Neg", "Sin"))
            return going, b(
                "If", b("Greater", b("Gather", y, 0), 0.0), then_branch=then, else_branch=otherwise
            )

        return looped(b, trips, None, [(x, noise(4))], outer)

    checked(model_of(function, noise(4), np.array(4)), (noise(4), np.array(4)))


def test_a_state_that_grows_is_left_to_the_cpu(interpreter):
    def function(b, x, trips):
        def step(b, i, going, y):
            return going, b("Concat", y, x, axis=0)

        return looped(b, trips, None, [(x, (noise(2), [None]))], step)

    arrays = noise(2), np.array(3)
    model = graph.clean(model_of(function, *arrays))
    with pytest.raises(BuildError, match="changes its shape from one iteration to the next"):
        plan_for(model)
    assert_same(run(model, *arrays, strict=False), [np.tile(arrays[0], 4)])


def test_each_iteration_draws_its_own_random_numbers(gpu):
    def function(b, x):
        body = body_of("body", lambda b, row: [b("Add", row, b("RandomUniform", shape=[8]))], noise(8))
        return b("Scan", x, body=body, num_scan_inputs=1)

    zeros = np.zeros((3, 8), "float32")
    assert len(np.unique(run(graph.clean(model_of(function, zeros)), zeros))) == zeros.size


def test_a_separable_convolution_in_a_body_stays_in_triton():
    x = noise(1, 16, 40, 40)

    def body(b, _, going, h):
        h = b("Conv", b("Conv", h, noise(16, 1, 3, 3), group=16, pads=[1] * 4), noise(16, 16, 1, 1))
        return going, b("Sub", h, b("ReduceMean", h))

    model = model_of(lambda b, start: looped(b, np.array(500), np.array(True), [(start, x)], body), x)
    (*_, loop) = (s for s in steps_of(graph.clean(model), "fp16", SM_90) if isinstance(s, Loop))
    assert next(candidates(loop, SM_90, {})).kernel.language == "triton"


@pytest.mark.heavy
def test_a_body_gets_no_fusion_that_only_cuda_cxx_has():
    def step(b, h, row):
        filters, mix = (
            b("DequantizeLinear", noise(*s, dtype="int8"), 0.01) for s in ((32, 1, 3, 3), (32, 32, 1, 1))
        )
        y = b("Conv", requantized(b, b("Add", h, row), 0.1), filters, group=32, pads=[1] * 4)
        return [b("Conv", requantized(b, y, 0.1), mix)]

    def function(b, h, x):
        return b("Scan", h, x, body=body_of("body", step, image, image), num_scan_inputs=1)

    image = noise(2, 32, 28, 28)
    plan = plan_for(graph.clean(model_of(function, image, np.stack([image] * 2))), "int8", target="sm_90")
    assert any(task.launches[0].tactic.startswith("loop") for task in plan.segments[0].tasks)
