"""LSTM, GRU and RNN."""

from tests.random_graphs.layers.table import generates
from tests.random_graphs.maker import need

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@generates(*GATES)
def recurrent(g, op, x):
    need(x.rank > 2 and min(x.least))
    x = g.op("Transpose", g.op("Reshape", x, [0, 0, -1]), perm=[2, 0, 1])
    need(max(x.sizes[0]) < 20)
    features, hidden = x.fixed(2), g.one_of(1, 2, 5, 8, 17)
    direction = g.one_of("forward", "reverse", "bidirectional")
    ways, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    inputs = [
        g.normal(ways, width, features, depth=features),
        g.normal(ways, width, hidden, depth=2 * hidden),
        g.one_of(None, g.normal(ways, 2 * width)),
        g.integers([x.sizes[1]], 1, x.least[0], "int32") if g.chance(0.4) else None,
        *(
            g.eighths([ways, x.sizes[1], hidden], -1, 1) if g.chance(0.4) else None
            for _ in range(1 + (op == "LSTM"))
        ),
        *[g.normal(ways, 3 * hidden)] * (op == "LSTM" and g.chance(0.3)),
    ]
    options = g.one_of({}, {"clip": 2.0}) | ({"linear_before_reset": g.one_of(0, 1)} if op == "GRU" else {})
    count = g.random.randint(1, 2 + (op == "LSTM"))
    return g.op(op, x, *inputs, outputs=count, hidden_size=hidden, direction=direction, **options)
