"""Writes a graph node by node, and runs each node alone on ONNX Runtime as it is added.

So every tensor has its expected values, for two runs with different data and dynamic sizes. A node is
rejected unless the comparison with them is sound in the graph's precision: see `rounding.py`.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from tensorkiln.runtime.cpu import onnx_runtime
from tests.random_graphs import rounding

RUNS = 2
TRIALS = 3 * RUNS  # the runs themselves, and then each twice more with rounding noise
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33)
MOST_ELEMENTS = 5000


class RejectedError(Exception):
    """The layer does not fit its input, or its result cannot be judged."""


def need(condition):
    if not condition:
        raise RejectedError


@dataclass(eq=False)
class Tensor:
    """An `exact` tensor has the same bits in a correct engine of any precision."""

    name: str
    trials: list
    exact: bool

    @property
    def runs(self):
        return self.trials[:RUNS]

    @property
    def dtype(self):
        return self.trials[0].dtype

    @property
    def rank(self):
        return self.trials[0].ndim

    @property
    def sizes(self):
        """For each axis, its size in each run."""
        return list(zip(*(array.shape for array in self.runs), strict=True))

    @property
    def shape(self):
        """None for a size that differs between the runs."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in self.sizes)

    @property
    def least(self):
        return tuple(map(min, self.sizes))

    def fixed(self, axis):
        need(-self.rank <= axis < self.rank and self.shape[axis])
        return self.shape[axis]


class Maker:
    def __init__(self, random, precision):
        self.random, self.precision = random, precision
        self.numbers = np.random.default_rng(random.randrange(2**32))
        self.opset = random.choice([13, 17, 18, 19, 21, 21, 22, 24, 26])
        self.nodes, self.inputs, self.constants = [], [], {}
        self.tensors = []  # those that any later layer may read
        self.filters = []
        self.decides_on_rounded = False
        self._names = 0

    def name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def one_of(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def each(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def normal(self, *shape, depth=1):
        return self.numbers.normal(0, depth**-0.5, shape)

    def partner(self, fits):
        need(found := list(filter(fits, self.tensors)))
        return self.random.choice(found)

    def input(self, sizes, dtype, draw):
        """A new input. A size is a number, or one for each run. `draw` makes the values for a shape."""
        sizes = [(size,) * RUNS if isinstance(size, int) else size for size in sizes]
        need(sizes and min(map(min, sizes)) > 0)
        runs = [np.asarray(draw(shape), dtype) for shape in zip(*sizes, strict=True)]
        need(max(array.size for array in runs) <= MOST_ELEMENTS)
        self.inputs.append(Tensor(self.name("x"), runs * (TRIALS // RUNS), rounding.fits_fp16(runs)))
        return self.inputs[-1]

    def integers(self, sizes, low, high, dtype="int64"):
        return self.input(sizes, dtype, lambda shape: self.numbers.integers(low, high + 1, shape))

    def eighths(self, sizes, low=-2, high=2):
        """Floats that FP16 holds exactly, with many ties."""
        return self.input(
            sizes, "float32", lambda shape: self.numbers.integers(8 * low, 8 * high + 1, shape) / 8
        )

    def setting(self, numbers):
        """A shape or some axes: mostly a constant, and sometimes an input."""
        return self.input([len(numbers)], "int64", lambda _: numbers) if self.chance(0.15) else numbers

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants[name := self.name("c")] = array
        return Tensor(name, [array] * TRIALS, rounding.fits_fp16([array]))

    def op(self, kind, *inputs, outputs=1, **attributes):
        """Adds a node. An input is a tensor, None, or the value of a constant."""
        given = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        names = [self.name("t") for _ in range(outputs)]
        node = helper.make_node(kind, [x.name if x else "" for x in given], names, **attributes)
        operands = [x for x in dict.fromkeys(given) if x and x.name not in self.constants]
        run = self._runner(node, operands, [x for x in dict.fromkeys(given) if x and x not in operands])
        noisy = [rounding.as_operand(x, kind, self.precision, self.numbers) for x in operands]
        trials = [run([each[trial] for each in noisy]) for trial in range(TRIALS)]
        exact = kind in rounding.KEEPS_EXACT and all(x.exact for x in given if x)
        if rounding.jumps(node, given) and not all(x.exact for x in operands):
            need(kind not in rounding.JUMPS_AT_A_POINT)
            need(rounding.is_stable(run, operands, self.precision))
            self.decides_on_rounded = True
        results = []
        for name, arrays in zip(names, zip(*trials, strict=True), strict=True):
            need(all(array.shape == arrays[trial % RUNS].shape for trial, array in enumerate(arrays)))
            need(max(array.size for array in arrays) <= MOST_ELEMENTS and arrays[0].ndim <= 6)
            is_exact = arrays[0].dtype.kind != "f" or (exact and rounding.fits_fp16(arrays))
            if not is_exact:
                arrays = rounding.as_result(arrays, RUNS, kind, self.precision, self.numbers)
            need(rounding.is_well_conditioned(arrays, RUNS, self.precision))
            results.append(Tensor(name, list(arrays), is_exact))
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def deciding(self, x, layer):
        """A discontinuous `layer` of `x` if its decisions are safe from rounding, else of an exact input."""
        with contextlib.suppress(RejectedError), self.attempt():
            return layer(x)
        return layer(self.eighths(x.sizes))

    @contextlib.contextmanager
    def attempt(self):
        """Forgets what was added inside, if it is rejected."""
        counts = [(items, len(items)) for items in (self.nodes, self.inputs, self.tensors)]
        try:
            yield
        except RejectedError:
            for items, count in counts:
                del items[count:]
            raise

    def share(self, *tensors):
        """In INT8, a later reader may get a shared tensor quantized for all of its readers."""
        for x in tensors:
            x.exact &= self.precision != "int8" or x.dtype.kind != "f"
            self.tensors.append(x)

    def _runner(self, node, operands, constants):
        graph = helper.make_graph(
            [node],
            "node",
            [declared(x, None) for x in operands],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
            [numpy_helper.from_array(x.trials[0], x.name) for x in constants],
        )
        ort = onnx_runtime()
        ort.set_default_logger_severity(4)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        with rejecting():
            session = ort.InferenceSession(self._model(graph).SerializeToString(), options, enable_fallback=0)

        def run(arrays):
            with rejecting():
                return session.run(
                    None, {x.name: np.asarray(a) for x, a in zip(operands, arrays, strict=True)}
                )

        return run

    def _model(self, graph):
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def finish(self):
        """The model, its inputs, and its outputs: each tensor that nothing reads, and some of the others."""
        read = set(names_read(self.nodes))
        made = [x for x in self.tensors if x not in self.inputs]
        outputs = [x for x in dict.fromkeys(made) if x.name not in read or self.chance(0.15)]
        inputs = [x for x in self.inputs if x.name in read]
        need(inputs and outputs)
        if self.precision == "int8":
            # Beside an input of one row, calibration keeps each batch whole. A graph may mix its rows.
            inputs.append(self.integers([1], 0, 0))
        graph = helper.make_graph(
            self.nodes,
            "random",
            [declared(x, [a if a == b else f"d{a}_{b}" for a, b in x.sizes]) for x in inputs],
            [declared(x, [None] * x.rank) for x in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read],
        )
        return self._model(graph), inputs, outputs


@contextlib.contextmanager
def rejecting():
    """ONNX Runtime refuses a node that the opset lacks, or that does not fit its inputs."""
    try:
        yield
    except Exception as error:  # its errors have no common base
        raise RejectedError from error


def declared(x, shape):
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def names_read(nodes):
    return (name for node in all_nodes(nodes) for name in node.input)
