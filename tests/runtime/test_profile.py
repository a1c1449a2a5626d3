import numpy as np
import onnx_ir as ir

import tensorkiln as tk
from tensorkiln import graph
from tensorkiln.runtime.timing import profile_engine


def test_a_layer_with_quotes_in_its_name_is_profiled():
    builder, x = graph.Builder(), graph.make_input("x", [1, 8])
    y = builder.node("Softmax", [x], name='the "last" one').outputs[0]
    engine = tk.build(ir.to_proto(builder.model([x], {"y": y})), device="cpu")
    rows = profile_engine(engine, {"x": np.zeros((1, 8), np.float32)})
    assert [(row.layers, row.kernel) for row in rows] == [(('the "last" one',), "Softmax")]
