"""Gathers, scatters, and the operators whose output sizes depend on the data."""

import numpy as np

from tests.random_graphs.layers.elementwise import flags
from tests.random_graphs.layers.table import ANY, NUMBER, generates
from tests.random_graphs.maker import need


def indices(g, sizes, length):
    """A constant or an input, with positions from either end of an axis."""
    need(length)
    if all(isinstance(size, int) for size in sizes) and (not sizes or g.chance(0.5)):
        return g.constant(g.numbers.integers(-length, length, sizes))
    return g.integers(sizes, -length, length - 1, g.one_of("int64", "int32"))


@generates("Gather", takes=ANY, weight=3)
def gather(g, op, x):
    if x.dtype == np.int64 and g.chance(0.6):
        table = g.one_of(*g.tensors)
        return g.op(op, table, x, axis=g.axis(table))
    axis = g.axis(x)
    return g.op(op, x, indices(g, g.each(g.one_of(0, 1, 1, 2), 1, 4), x.least[axis]), axis=axis)


@generates("GatherElements", takes=ANY)
def gather_elements(g, op, x):
    axis, sizes = g.axis(x), x.sizes
    sizes[axis] = g.random.randint(1, 4)
    return g.op(op, x, indices(g, sizes, x.least[axis]), axis=axis)


@generates("GatherND", takes=ANY)
def gather_nd(g, op, x):
    need(x.rank and min(x.least))
    batch = g.random.randrange(min(x.rank, 2))
    ends = np.array(x.least[batch : g.random.randint(batch + 1, x.rank)])
    sizes = [*x.sizes[:batch], *g.each(g.one_of(1, 2), 1, 3), len(ends)]
    return g.op(
        op, x, g.input(sizes, "int64", lambda s: g.numbers.integers(-ends, ends, s)), batch_dims=batch
    )


def updates_for(g, x, sizes):
    if x.dtype.kind == "f":
        return g.op(g.one_of("Tanh", "Neg"), g.eighths(sizes))
    return g.integers(sizes, 0, 1 if x.dtype == bool else 9, x.dtype)


def scatter_elements(g, x, options):
    """Without a reduction, no place is named twice."""
    axis, sizes = g.axis(x), x.sizes
    length = x.least[axis]
    sizes[axis] = g.random.randint(1, length)

    def draw(shape):
        if options:
            return g.numbers.integers(-length, length, shape)
        whole = list(shape)
        whole[axis] = length
        return np.argsort(g.numbers.random(whole), axis).take(range(shape[axis]), axis)

    places = g.input(sizes, "int64", draw)
    updates = g.op("GatherElements", x, places, axis=axis) if g.chance(0.3) else updates_for(g, x, sizes)
    updates = g.op("Slice", updates, [-1], [-99999], [axis], [-1]) if g.chance(0.3) else updates
    return g.op("ScatterElements", x, places, updates, axis=axis, **options)


def scatter_nd(g, x, options):
    lead = x.least[: g.random.randint(1, x.rank)]
    count = g.random.randint(1, min(int(np.prod(lead)), 5))

    def draw(_):
        return np.stack(np.unravel_index(g.numbers.choice(np.prod(lead), count, bool(options)), lead), -1)

    places = g.constant(draw(None)) if g.chance(0.5) else g.input([count, len(lead)], "int64", draw)
    updates = (
        g.op("GatherND", x, draw(None))
        if g.chance(0.3)
        else updates_for(g, x, [count, *x.sizes[len(lead) :]])
    )
    return g.op("ScatterND", x, places, updates, **options)


@generates("ScatterElements", "ScatterND", takes=ANY, weight=3)
def scatters(g, op, x):
    """A chain of them, which may work in one buffer, with other readers of its links."""
    need(x.rank and min(x.least))
    results = []
    for _ in range(g.one_of(1, 1, 2, 3)):
        reduction = g.one_of("add", "add", "max", "min", "mul") if g.opset >= 18 and g.chance(0.4) else None
        options = {"reduction": reduction} if reduction and x.dtype != bool else {}
        before, x = x, g.op("Clip", x) if x.dtype.kind == "f" and g.chance(0.3) else x
        x = (scatter_nd if op == "ScatterND" else scatter_elements)(g, x, options)
        if g.chance(0.3):
            results.append(g.op("Abs" if x.dtype != bool else "Not", before))
    return [*results, x]


@generates("OneHot", takes=ANY, weight=0.7)
def one_hot(g, op, x):
    x = x if x.dtype == np.int64 else g.integers(x.sizes[:2], -6, 6)
    return g.op(
        op, x, g.random.randint(1, 6), np.float32([-0.5, 1]), axis=g.random.randint(-x.rank - 1, x.rank)
    )


@generates("TopK", takes=NUMBER, weight=2)
def top_k(g, op, x):
    axis = g.axis(x)
    need(min(x.least))
    count, largest = g.random.randint(1, x.least[axis]), g.one_of(0, 1, 1)
    k = g.integers([1], 1, count) if g.chance(0.2) else [count]
    return g.deciding(x, lambda x: g.op(op, x, k, outputs=2, axis=axis, largest=largest))


@generates("NonZero", takes=ANY, weight=2)
def non_zero(g, op, x):
    need(x.rank)
    places = g.op(op, x if x.exact else flags(g, x))
    return g.op("GatherND", x, g.op("Transpose", places)) if g.chance(0.6) else places


@generates("Compress", takes=ANY, weight=2)
def compress(g, op, x):
    need(x.rank)
    if g.chance(0.3):
        return g.op(op, x, g.op("Reshape", flags(g, x), [-1]))
    axis = g.axis(x)
    return g.op(op, x, g.integers([x.sizes[axis]], 0, 1, "bool"), axis=axis)


@generates("NonMaxSuppression", takes=ANY)
def non_max_suppression(g, op, x):
    """No overlap of such boxes comes near these thresholds, and no two scores are equal."""
    need(x.rank)
    images, count, classes = g.one_of(1, 2), x.sizes[-1], g.one_of(1, 3)
    centred = g.one_of(0, 1)

    def draw(shape):
        corner, size = (g.numbers.integers(low, 5, (*shape[:2], 2)) / 2 for low in (0, 1))
        return np.concatenate([corner, size if centred else corner + size], -1)

    boxes = g.input([images, count, 4], "float32", draw)
    scores = g.input([images, classes, count], "float32", lambda s: np.argsort(g.numbers.random(s)) / 16)
    settings = [g.one_of(1, 3, 1000)], [g.one_of(0.1015625, 0.4921875)], g.one_of(None, [0.125], [9.0])
    kept = g.op(op, boxes, scores, *settings, center_point_box=centred)
    return [kept, g.op("GatherND", scores, kept)] if g.chance(0.5) else kept


@generates("Unique", takes=NUMBER, weight=0.5)
def unique(g, op, x):
    need(
        x.rank and min(x.least) and max(array.size for array in x.runs) <= 200
    )  # sorting is slow to interpret
    return g.op(op, x if x.exact else g.eighths(x.sizes), outputs=g.one_of(1, 4), sorted=g.one_of(0, 1))


@generates("TensorScatter", weight=0.5)
def tensor_scatter(g, op, x):
    need(x.rank > 1 and min(x.least))
    axis, mode = g.random.randrange(1, x.rank), g.one_of("linear", "circular")
    count = g.random.randint(1, x.least[axis])
    starts = g.integers([x.sizes[0]], 0, x.least[axis] - count * (mode == "linear"))
    updates = g.op("Slice", g.op("Neg", x), [0], [count], [axis])
    return g.op(op, x, updates, starts, axis=axis, mode=mode)


@generates("Col2Im", weight=0.5)
def columns_to_image(g, op, x):
    need(x.rank == 4 and min(x.least))
    blocks, channels, strides = np.array([x.fixed(2), x.fixed(3)]), x.fixed(1), g.each(2, 1, 2)
    block = np.array([g.one_of(*(n for n in (1, 2, 3, 4) if channels % n == 0)), 1])[:: g.one_of(1, -1)]
    return g.op(op, g.op("Reshape", x, [0, 0, -1]), (blocks - 1) * strides + block, block, strides=strides)
