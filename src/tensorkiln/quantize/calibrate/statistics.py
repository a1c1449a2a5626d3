"""What calibration keeps of the data. Each kind has a fixed size, and two of a kind merge into one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.options import Range

_HALF_BINS = 1 << 14
_CHUNK = 1 << 17
_PEAKS = 8
_BLOCK = 576


@dataclass
class Histogram:
    """Counts in equal bins from -2**exponent to 2**exponent. Exact zeros are not counted.

    The span only ever doubles, which joins whole bins, so the counts do not depend on the order of the data.
    """

    exponent: int = -100
    counts: Array = field(default_factory=lambda: np.zeros(2 * _HALF_BINS, np.int64))

    @property
    def edges(self) -> Array:
        return np.linspace(-(2.0**self.exponent), 2.0**self.exponent, len(self.counts) + 1)

    def add(self, values: Array, peak: float) -> None:
        """`peak` is the largest magnitude among the values."""
        if peak:
            self._widen(math.frexp(peak)[1])
        factor, flat = np.float32(_HALF_BINS / 2.0**self.exponent), values.reshape(-1)
        for start in range(0, len(flat), _CHUNK):
            chunk = flat[start : start + _CHUNK]
            bins = np.floor(chunk * factor).astype(np.intp)
            bins += _HALF_BINS
            self.counts += np.bincount(bins, minlength=len(self.counts))
            self.counts[_HALF_BINS] -= np.count_nonzero(chunk == 0)

    def merge(self, other: Self) -> None:
        self._widen(other.exponent)
        wide = Histogram(other.exponent, other.counts)
        wide._widen(self.exponent)
        self.counts = self.counts + wide.counts

    def _widen(self, exponent: int) -> None:
        if exponent > self.exponent:
            joined = self.counts.reshape(-1, min(2 ** (exponent - self.exponent), _HALF_BINS)).sum(axis=1)
            self.counts, self.exponent = np.pad(joined, _HALF_BINS - len(joined) // 2), exponent


@dataclass
class Peaks:
    """For each channel, the few largest values that whole samples reached, above and below zero.

    The gap between the first and the second says how far an unseen sample may go beyond the first.
    """

    tops: Array  # [side, rank, channel]: side 0 is above zero and side 1 below, both as magnitudes
    samples: int = 0
    values: int = 0  # in one channel, over all samples

    @classmethod
    def of(cls, lows: Array, highs: Array, values: int) -> Self:
        """From the minima and the maxima, as [sample, channel]."""
        return cls(_largest(np.maximum(np.stack([highs, -lows]), 0)), len(lows), values)

    def centred(self) -> tuple[Array, Peaks]:
        """The middle of each channel's range, and the peaks about it."""
        middle = (self.tops[0, 0] - self.tops[1, 0]) / 2
        tops = np.maximum(self.tops - np.stack([middle, -middle])[:, None], 0)
        return middle, Peaks(tops, self.samples, self.values)

    def merge(self, other: Self) -> None:
        self.tops = _largest(np.concatenate([self.tops, other.tops], axis=1))
        self.samples += other.samples
        self.values += other.values


def _largest(tops: Array) -> Array:
    return np.sort(tops, axis=1)[:, : -_PEAKS - 1 : -1]


@dataclass
class Moments:
    """The mean of a layer's input patches and, if `gram` is not None, its second moments.

    Those are kept for blocks of neighbouring columns, so their size is linear in the layer's width.
    """

    total: Array  # [group, column]
    gram: Array | None  # [group, block, column, column], about `centre`
    centre: Array
    count: int = 0

    @classmethod
    def around(cls, patches: Array, second: bool) -> Self:
        """Empty moments. Squares are summed about the mean of these patches, which keeps float32 accurate."""
        groups, columns, _ = patches.shape
        blocks = -(-columns // _BLOCK)
        width = -(-columns // blocks)
        gram = np.zeros((groups, blocks, width, width), np.float32) if second else None
        return cls(np.zeros((groups, columns)), gram, patches.mean(axis=2))

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)

    def add(self, patches: Array) -> None:
        self.total += patches.sum(axis=2, dtype=np.float64)
        self.count += patches.shape[2]
        if self.gram is not None:
            blocks = self._blocks(patches - self.centre[..., None])
            self.gram += blocks @ blocks.swapaxes(2, 3)

    def merge(self, other: Self) -> None:
        if self.gram is not None and other.gram is not None:
            self.gram += other.count * (other.covariance() + self._outer(other.mean - self.centre))
        self.total += other.total
        self.count += other.count

    def covariance(self) -> Array:
        assert self.gram is not None
        return np.asarray(self.gram / max(self.count, 1) - self._outer(self.mean - self.centre), np.float32)

    def _outer(self, vector: Array) -> Array:
        blocks = self._blocks(vector[..., None].astype(np.float32))
        return np.asarray(blocks * blocks.swapaxes(2, 3))

    def _blocks(self, patches: Array) -> Array:
        assert self.gram is not None
        groups, blocks, width, _ = self.gram.shape
        if spare := blocks * width - patches.shape[1]:
            patches = np.pad(patches, ((0, 0), (0, spare), (0, 0)))
        return patches.reshape(groups, blocks, width, -1)


@dataclass
class Statistics:
    """By tensor name, but `moments` by layer name. `exact_scales` hold an input's pixels exactly."""

    samples: int = 0
    extremes: dict[str, Range] = field(default_factory=dict)
    peaks: dict[str, Peaks] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    exact_scales: dict[str, frozenset[float]] = field(default_factory=dict)
    records: dict[str, tuple[float, bytes]] = field(default_factory=dict)  # largest magnitude, its sample

    def widen(self, tensor: str, low: float, high: float) -> None:
        known = self.extremes.get(tensor, (math.inf, -math.inf))
        self.extremes[tensor] = min(known[0], low), max(known[1], high)

    def merge(self, other: Self) -> None:
        """Takes in the statistics of other samples. `other` must not be used afterwards."""
        self.samples += other.samples
        for tensor, (low, high) in other.extremes.items():
            self.widen(tensor, low, high)
        for tensor, scales in other.exact_scales.items():
            self.exact_scales[tensor] = self.exact_scales.get(tensor, scales) & scales
        for tensor, record in other.records.items():
            self.records[tensor] = max(self.records.get(tensor, record), record)
        for kind in ("peaks", "histograms", "moments"):
            mine = getattr(self, kind)
            for key, theirs in getattr(other, kind).items():
                if mine.setdefault(key, theirs) is not theirs:
                    mine[key].merge(theirs)
