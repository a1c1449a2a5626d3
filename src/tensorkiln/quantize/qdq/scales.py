"""What calibration decides: ranges, channel factors and integer weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.options import Range
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.optimize.gptq import QuantizedWeights
from tensorkiln.quantize.qdq.placement import Placement

_WIDEST_SHARING = 4.0  # a tensor gives up at most two bits to share the scale of a Concat


@dataclass(frozen=True)
class Storage:
    """How tensors are held: as (value − offset) / factor by channel, and then quantized within a range."""

    ranges: dict[str, Range]  # of the stored values
    factors: dict[str, Array] = field(default_factory=dict)
    offsets: dict[str, Array] = field(default_factory=dict)  # only of tensors that have factors
    multiplied: frozenset[str] = frozenset()  # tensors that take their factors from a Mul, not from weights
    by_token: frozenset[str] = (
        frozenset()
    )  # tensors that layers read with a scale for each row, not in a range


@dataclass(frozen=True)
class Quantization:
    """Any set of layers can be taken from a plan to run in integers; the others then stay in float."""

    storage: Storage
    weights: dict[str, QuantizedWeights]


def share_params(
    network: Network, placement: Placement, ranges: Mapping[str, Range]
) -> dict[str, QuantParams]:
    """Parameters for each quantized tensor. Operators that move values keep them, so they move integers."""
    read_by_layers = {network.layers[key].data.name for key in placement.layers}
    groups: dict[str, _Group] = {}
    for tensor in placement.readers:
        sources = [groups[source] for source in placement.moved_from.get(tensor, ())]
        sources.sort(key=lambda source: source.low - source.high)
        group = sources[0] if sources else _Group(*ranges[tensor], np.inf, [])
        for source in sources[1:]:
            other = groups[source.members[0]]
            if other is not group:
                group.low, group.high = min(group.low, other.low), max(group.high, other.high)
                if group.high - group.low <= _WIDEST_SHARING * other.narrowest:
                    group.members += other.members
                    group.narrowest = min(group.narrowest, other.narrowest)
                    groups.update(dict.fromkeys(other.members, group))
        group.members.append(tensor)
        groups[tensor] = group
        if tensor in read_by_layers:
            group.narrowest = min(group.narrowest, group.high - group.low)
    return {
        tensor: QuantParams.covering(group.low, group.high, network.dtype) for tensor, group in groups.items()
    }


@dataclass
class _Group:
    low: float
    high: float
    narrowest: float  # the least width that a member had when a layer read it
    members: list[str]
