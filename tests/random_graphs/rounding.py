"""What keeps one tight tolerance sound for every random graph.

- Each tensor is also computed with the rounding noise of the graph's precision (Monte Carlo arithmetic).
  A node that magnifies the noise to a quarter of the tolerance is rejected.
- A discontinuous operator gets operands that no precision rounds, or ones so far from every threshold and tie
  that no rounding changes a decision. Integer and boolean outputs must therefore be equal.
"""

import numpy as np
from onnx import TensorProto, helper

# The root mean square of the error, as a share of the output's own or of 1, whichever is more.
TOLERANCE = {"fp32": 2e-5, "fp16": 5e-3, "int8": 8e-2}
RELATIVE_NOISE = {"fp32": 2**-21, "fp16": 2**-11, "int8": 2**-11}
LARGEST = {"f": 60, "i": 2**15, "u": 2**15, "b": 1}

QUANTIZED = {"Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul"}
JUMPS_AT_A_POINT = {"Equal", "NonZero"}
JUMPS = JUMPS_AT_A_POINT | {
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual"),
    *("Mod", "NonMaxSuppression", "QuantizeLinear", "Round", "Shrink", "Sign", "ThresholdedRelu", "TopK"),
    *("DynamicQuantizeLinear", "Unique"),
}
KEEPS_EXACT = JUMPS | {
    *("Abs", "Add", "Cast", "Clip", "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements"),
    *(
        "GatherND",
        "Identity",
        "Max",
        "MaxPool",
        "Min",
        "Neg",
        "Pad",
        "ReduceMax",
        "ReduceMin",
        "Relu",
        "Reshape",
    ),
    *("ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze"),
    "Where",
}


def fits_fp16(arrays):
    return all(a.dtype.kind != "f" or np.array_equal(a, a.astype(np.float16)) for a in arrays)


def jumps(node, inputs):
    if node.op_type == "Cast":
        return helper.get_node_attr_value(node, "to") != TensorProto.FLOAT
    if node.op_type == "CastLike":
        return inputs[1].dtype != np.float32
    return node.op_type in JUMPS or (node.op_type == "MaxPool" and len(node.output) > 1)


def relative_error(found, truth):
    if not truth.size:
        return 0.0
    error, size = (np.sqrt(np.mean(np.square(a, dtype=np.float64))) for a in (found - truth, truth))
    return error / max(size, 1)


def int8_step(arrays):
    return max(np.abs(array).max(initial=0) for array in arrays) / 127


def _with_noise(trials, runs, relative, step, numbers):
    def noisy(a):
        return np.asarray(a + numbers.uniform(-1, 1, a.shape) * (np.abs(a) * relative + step / 2), a.dtype)

    return [*trials[:runs], *map(noisy, trials[runs:])]


def as_operand(x, kind, precision, numbers):
    if kind not in QUANTIZED or precision != "int8" or x.dtype.kind != "f":
        return x.trials
    return _with_noise(x.trials, len(x.runs), 0, int8_step(x.runs), numbers)


def as_result(trials, runs, kind, precision, numbers):
    step = int8_step(trials) if kind in QUANTIZED and precision == "int8" else 0
    with np.errstate(invalid="ignore"):
        return _with_noise(trials, runs, RELATIVE_NOISE[precision], step, numbers)


def is_well_conditioned(trials, runs, precision):
    kind = trials[0].dtype.kind
    if not all((np.abs(array.astype(np.float64)) <= LARGEST[kind]).all() for array in trials):
        return False
    errors = (relative_error(array, trials[trial % runs]) for trial, array in enumerate(trials))
    return kind != "f" or max(errors) <= TOLERANCE[precision] / 4


def _margin(x, precision):
    """A bound on how far an engine's value of any element is from the expected one."""
    runs = x.runs
    noise = max(np.abs(a - runs[trial % len(runs)]).max(initial=0) for trial, a in enumerate(x.trials))
    return max(8 * noise, 2 * TOLERANCE[precision], 2 * int8_step(runs) * (precision == "int8"))


def is_stable(run, operands, precision):
    """Whether no decision of a node changes when its operands move within their margins.

    The signs of the moves follow each bit of the elements' numbers in turn. So every element is moved both
    ways, and every two elements are moved towards and away from each other.
    """
    margins = [0 if x.exact else _margin(x, precision) for x in operands]
    for arrays in zip(*(x.runs for x in operands), strict=True):
        expected, starts = run(arrays), np.cumsum([0, *(array.size for array in arrays)])
        places = [
            start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, arrays, strict=False)
        ]
        for bit in range(int(starts[-1]).bit_length() + 1):
            for sign in (1, -1):
                moved = [
                    np.asarray(array + sign * margin * (1 - 2 * (place >> bit & 1)), array.dtype)
                    if margin
                    else array
                    for array, margin, place in zip(arrays, margins, places, strict=True)
                ]
                if not all(map(_follows, run(moved), expected, [max(margins)] * len(expected))):
                    return False
    return True


def _follows(found, expected, margin):
    """A float result may pass the move on, as TopK's values do, but no more."""
    slack = min(1.01 * margin + 1e-6, 0.25) if expected.dtype.kind == "f" else 0
    return found.shape == expected.shape and np.allclose(found, expected, 0, slack)
