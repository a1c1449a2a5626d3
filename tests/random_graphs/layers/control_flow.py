"""If, with random layers in its branches, and Loop and Scan."""

from onnx import TensorProto, helper

from tests.random_graphs.layers.movement import size_of
from tests.random_graphs.layers.reductions import reduced
from tests.random_graphs.layers.table import ANY, add_layer, generates
from tests.random_graphs.maker import RUNS, Tensor, declared, need


def condition(g, x):
    need(x.rank and min(x.least))
    match g.random.randrange(3):
        case 0:
            return g.op("Greater", size_of(g, x, axis := g.axis(x)), x.least[axis])
        case 1 if x.dtype.kind == "f":
            return g.op("Greater", reduced(g, "ReduceMax", x, list(range(x.rank)), 0), g.one_of(0.5, 2.5))
    return g.integers([1], 0, 1, "bool")


def branch(g, x):
    first = len(g.nodes)
    y = g.op("Identity", add_layer(g, x)[-1] if g.chance(0.8) else x)
    nodes, g.nodes[first:] = g.nodes[first:], []
    return y, helper.make_graph(nodes, g.name("branch"), [], [declared(y, None)])


@generates("If", takes=ANY, weight=4)
def conditional(g, op, x):
    test, (yes, then_branch), (no, else_branch) = condition(g, x), branch(g, x), branch(g, x)
    need((yes.dtype, yes.rank) == (no.dtype, no.rank))
    trials = [(yes if test.runs[trial % RUNS].item() else no).trials[trial] for trial in range(len(x.trials))]
    y = Tensor(g.name("t"), trials, yes.exact and no.exact)
    g.nodes.append(
        helper.make_node(op, [test.name], [y.name], then_branch=then_branch, else_branch=else_branch)
    )
    return y


def fading(g, name, inputs, passed=()):
    """A body that gives the inputs `passed`, and then twice a mix of its last two inputs."""
    row, state = (each.name for each in inputs[-2:])
    half, mixed, new, copy, *copies = (g.name("t") for _ in range(4 + len(passed)))
    nodes = [
        helper.make_node("Softsign", [state], [half]),
        helper.make_node(g.one_of("Add", "Sub", "Mul"), [half, row], [mixed]),
        helper.make_node(g.one_of("Tanh", "Sigmoid", "Sin"), [mixed], [new]),
        helper.make_node("Neg", [new], [copy]),
        *(helper.make_node("Identity", [a], [b]) for a, b in zip(passed, copies, strict=True)),
    ]
    outputs = map(helper.make_empty_tensor_value_info, [*copies, new, copy])
    return helper.make_graph(nodes, g.name(name), inputs, list(outputs))


def inner(g, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(g.name("t"), dtype, shape)


@generates("Scan")
def scan(g, op, x):
    axis = g.axis(x) % x.rank
    need(min(x.least) and max(x.sizes[axis]) < 10)
    return g.op(
        op,
        g.op("Gather", x, 0, axis=axis),
        x,
        outputs=2,
        body=fading(g, "body", [inner(g, shape=[None] * (x.rank - 1)) for _ in range(2)]),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[g.one_of(0, 1)],
        scan_output_axes=[g.axis(x) % x.rank],
        scan_output_directions=[g.one_of(0, 1)],
    )


@generates("Loop")
def loop(g, op, x):
    need(x.rank and min(x.least))
    axis = g.axis(x)
    need(max(x.sizes[axis]) < 10)
    trips = size_of(g, x, axis) if g.chance(0.5) else g.op("Squeeze", g.integers([1], 1, 4))
    inputs = [inner(g, TensorProto.INT64, []), inner(g, TensorProto.BOOL, []), inner(g), inner(g)]
    body = fading(g, "body", inputs, [each.name for each in inputs[1:3]])
    return g.op(op, trips, None, x, g.op("Cos", x), outputs=3, body=body)[1:]
