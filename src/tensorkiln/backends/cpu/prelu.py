"""PRelu as a maximum. ONNX Runtime's own kernel branches on each value, and takes five times as long."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.builder import CpuBuilder
from tensorkiln.graph.edit import take_over
from tensorkiln.graph.query import constant, is_op


def rewrite(b: CpuBuilder) -> bool:
    """Whether it changed the graph. With a slope of 0, infinity would become NaN."""
    changed = False
    for node in list(b.graph):
        slopes = constant(node.inputs[1]) if is_op(node, "PRelu") else None
        if slopes is not None and slopes.dtype == np.float32 and ((slopes <= 1) & (slopes != 0)).all():
            b.anchor, changed = node, True
            take_over(node.outputs[0], b("Max", node.inputs[0], b("Mul", *node.inputs)))
            b.graph.remove(node, safe=True)
    return changed
