"""Fourier transforms, as a GEMM with the transform's matrix, and the windows that go with them."""

from __future__ import annotations

import math

from tensorkiln.backends.cuda.ir.index import Expr, Index, expr, minimum
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, position, real, select, widen
from tensorkiln.backends.cuda.lowering.axes import whole
from tensorkiln.backends.cuda.lowering.node import Node, fixed, kernel_type, lowers
from tensorkiln.backends.cuda.lowering.ops.conv_matmul import batched
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.engine.dtypes import DType

_LONGEST = 4096  # the work grows as the square of the length, and a fast transform on the CPU then wins
_COSINE_SUMS = {
    "HannWindow": (0.5, 0.5),
    "HammingWindow": (25 / 46, 21 / 46),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


@lowers(*_COSINE_SUMS)
def window(node: Node) -> Tensor:
    (size,), dtype = node.sizes(0) or [expr(0)], kernel_type(node.source.outputs[0].dtype)
    first, second, *rest = _COSINE_SUMS[node.op]
    weights = [node.get("alpha", first), -node.get("beta", second), *rest]

    def at(index: Index) -> Scalar:
        angle = real(index[0]) * math.tau / real(size - 1 + node.get("periodic", 1))
        terms = [apply("cos", angle * n) * weight for n, weight in enumerate(weights) if n]
        return widen(cast(sum(terms[1:], terms[0]) + weights[0], dtype))

    return Tensor((size,), at)


def _transformed(node: Node, x: Tensor, length: Expr, *, inverse: bool, onesided: bool) -> Tensor:
    """Of [..., samples, 1 or 2], which is cut or filled up with zeros to `length`."""
    if length.usual > _LONGEST:
        raise UnsupportedError(f"the GPU has no fast Fourier transform, for over {_LONGEST} points")
    parts, half, to_real = fixed(x.shape[-1], "the last axis"), length // 2 + 1, inverse and onesided
    samples = minimum(x.shape[-2], half if to_real else length)
    bins, results = half if onesided and not inverse else length, 1 if to_real else 2

    def entry(index: Index) -> Scalar:
        """The angle is reduced in integers. A product with an imaginary part is a quarter of a turn more."""
        sample, frequency = index[0] // parts, index[1] // results
        turns = cast(apply("rem", whole(sample) * whole(frequency), whole(length)), DType.FLOAT32)
        angle = turns * (math.tau if inverse else -math.tau) / real(length)
        quarters = position(index[0] % parts - index[1] % results)
        sine = apply("sin", angle) * -cast(quarters, DType.FLOAT32)
        value = select(apply("eq", quarters, 0), apply("cos", angle), sine)
        if to_real:  # the other half of the spectrum mirrors this one
            value = select(apply("eq", position(sample * 2 % length), 0), value, value * 2)
        return value / real(length) if inverse else value

    matrix = node.builder.keep(Tensor((samples * parts, bins * results), entry))
    rows = x.narrow(-2, 0, samples).reshape([*(x.shape[:-2] or [1]), samples * parts])
    return batched(node, rows, matrix).reshape([*x.shape[:-2], bins, results])


@lowers("DFT")
def discrete_fourier_transform(node: Node) -> Tensor:
    (axis,), inverse, onesided = node.integers(2) or [-2], node.get("inverse", 0), node.get("onesided", 0)
    x = node.floats(0).move_axis(axis, -2)
    (length,) = node.sizes(1) or [x.shape[-2] * 2 - 2 if inverse and onesided else x.shape[-2]]
    return _transformed(node, x, length, inverse=inverse, onesided=onesided).move_axis(-2, axis)


@lowers("STFT")
def short_time_fourier_transform(node: Node) -> Tensor:
    x, weights, (hop,) = node.builder.cheap(node.floats(0)), node.optional(2), node.sizes(1) or [expr(1)]
    (length,) = weights.shape if weights is not None else node.sizes(3) or x.shape[1:2]
    if x.rank != 3:
        raise UnsupportedError("its signal does not have three axes")
    node.builder.require(hop - 1, f"The step of {node.label} must be positive.")
    node.builder.require(x.shape[1] - length, f"The signal is shorter than a frame of {node.label}.")

    def at(index: Index) -> Scalar:
        value = x.at((index[0], index[1] * hop + index[2], index[3]))
        return value if weights is None else value * weights.at(index[2:3])

    frames = Tensor((x.shape[0], (x.shape[1] - length) // hop + 1, length, x.shape[2]), at)
    return _transformed(node, frames, length, inverse=False, onesided=node.get("onesided", 1))
