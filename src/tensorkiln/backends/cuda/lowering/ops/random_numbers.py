"""Random numbers. A small kernel draws a seed in each run, and every element is a hash of it and its place.

The hash is the output function of SplitMix64 (Steele, Lea and Flood, "Fast Splittable Pseudorandom Number
Generators", 2014).
"""

from __future__ import annotations

import hashlib
import math

import numpy as np

from tensorkiln.backends.cuda.ir.index import Index, Shape, Var, expr, exprs, flatten
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, literal, load, position, select, widen
from tensorkiln.backends.cuda.ir.steps import Routine
from tensorkiln.backends.cuda.ir.storage import constant, dense
from tensorkiln.backends.cuda.kernels.routines import library
from tensorkiln.backends.cuda.lowering.broadcast import combine
from tensorkiln.backends.cuda.lowering.node import Node, kernel_type, lowers
from tensorkiln.backends.cuda.lowering.ops.scans import prefix_sums
from tensorkiln.backends.cuda.lowering.tensor import Tensor
from tensorkiln.engine.dtypes import DType

_GOLDEN = 0x9E3779B97F4A7C15
_BITS = 24  # of a float32


def _mixed(x: Scalar) -> Scalar:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = apply("xor", x, apply("shr", x, shift)) * factor
    return x


def _bits(node: Node, shape: Shape) -> Tensor:
    """64 for each element. With a `seed`, an engine gives the same series of draws whenever it is loaded."""
    key = hashlib.sha256(repr((node.name, node.get("seed"))).encode()).digest()
    counter, seed = constant(np.frombuffer(key[:8], np.int64)), dense((), DType.INT64)
    node.builder.add(
        Routine(
            axes=(Var("block", expr(1)),),
            library=library("seeds"),
            function="draw_seed",
            arguments=(counter, seed, node.get("seed") is None),
            outputs=(seed,),
            warps=1,
            is_random=True,
        )
    )
    start = _mixed(cast(load(seed, ()), DType.UINT64))
    return Tensor(
        shape, lambda at: _mixed(cast(position(flatten(at, shape)), DType.UINT64) * _GOLDEN + start)
    )


def _fraction(bits: Scalar, part: int = 0) -> Scalar:
    """From 0 to just under 1."""
    own = apply("and", apply("shr", bits, 32 * part), 2**_BITS - 1)
    return cast(cast(own, DType.INT32), DType.FLOAT32) * math.ldexp(1, -_BITS)


def _as_output(node: Node, y: Tensor) -> Tensor:
    dtype = kernel_type(node.source.outputs[0].dtype)
    return y.map(lambda value: widen(cast(value, dtype)))


def _shape(node: Node) -> Shape:
    return node[0].shape if node.op.endswith("Like") else exprs(node.get("shape"))


@lowers("RandomUniform", "RandomUniformLike")
def uniform(node: Node) -> Tensor:
    low, high = node.get("low", 0.0), node.get("high", 1.0)
    return _as_output(node, _bits(node, _shape(node)).map(lambda bits: _fraction(bits) * (high - low) + low))


@lowers("RandomNormal", "RandomNormalLike")
def normal(node: Node) -> Tensor:
    """By the Box-Muller transform."""

    def drawn(bits: Scalar) -> Scalar:
        radius = apply("sqrt", apply("log", 1.0 - _fraction(bits)) * -2.0)
        unit = radius * apply("cos", _fraction(bits, 1) * math.tau)
        return unit * float(node.get("scale", 1.0)) + float(node.get("mean", 0.0))

    return _as_output(node, _bits(node, _shape(node)).map(drawn))


@lowers("Bernoulli")
def bernoulli(node: Node) -> Tensor:
    def drawn(bits: Scalar, chance: Scalar) -> Scalar:
        return apply("lt", _fraction(bits), cast(chance, DType.FLOAT32))

    return _as_output(node, combine(node, drawn, _bits(node, node[0].shape), node[0]))


@lowers("Multinomial")
def multinomial(node: Node) -> Tensor:
    """A draw is the number of classes whose cumulative weight does not pass a uniform number."""
    builder, logits = node.builder, node.builder.cheap(node.floats(0))
    batch, classes = logits.shape
    top = builder.reduce("max", (batch,), (classes,), lambda at, place: logits.at((*at, *place)))
    sums = prefix_sums(builder, Tensor(logits.shape, lambda at: apply("exp", logits.at(at) - top.at(at[:1]))))
    bits = _bits(node, exprs([batch, node.get("sample_size", 1)]))

    def passed(at: Index, place: Index) -> Scalar:
        drawn = _fraction(bits.at(at)) * sums.at((at[0], classes - 1))
        return cast(apply("le", sums.at((at[0], *place)), drawn), DType.INT32)

    return _as_output(node, builder.reduce("add", bits.shape, (classes - 1,), passed))


@lowers("Dropout")
def dropout(node: Node) -> list[Tensor]:
    """Cleaning has removed those that are known not to be in training mode."""
    x, given, training = node.floats(0), node.optional(1), node.optional(2)
    ratio = literal(0.5) if given is None else cast(given.reshape([]).element, DType.FLOAT32)
    ratio = literal(0) if training is None else select(training.reshape([]).element, ratio, 0)
    mask = _bits(node, x.shape).map(lambda bits: apply("ge", _fraction(bits), ratio))
    return [combine(node, lambda x, kept: select(kept, x / (1.0 - ratio), 0), x, mask), mask]
