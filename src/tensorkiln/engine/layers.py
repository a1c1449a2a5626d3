"""What a back end reports about the layers of its plan."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """One node of the portable graph, as it really runs. Q/DQ nodes and weight casts are not layers."""

    name: str
    op: str
    precision: str  # one of `PRECISIONS`
    device: str  # "cpu" or "cuda"
    macs: int = 0  # multiply-accumulates at the tuned shape
    reason: str = ""  # why the precision or the device is not the one asked for
    output_type: str = ""  # on the GPU, what the precision plan rounds its first output to
    weight_type: str = ""  # that of its quantized weights, where it multiplies in another
