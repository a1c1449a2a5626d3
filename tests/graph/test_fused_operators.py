"""ONNX Runtime's fused operators become standard ones, which give its own results."""

import numpy as np
import pytest

from tensorkiln import graph
from tests.support.gpu import assert_same, model_of, noise, on_onnx_runtime

X, SKIP, ROW = noise(2, 7, 32), noise(7, 2, 32).reshape(2, 7, 32), noise(32)
WEIGHTS, BIAS, MEMORY = noise(32, 96) / 4, noise(96), noise(2, 9, 32)
LENGTHS = np.array([7, 3], np.int32)
FLAGS = (np.arange(7) < LENGTHS[:, None]).astype(np.int32)
IDS, PLACES = np.arange(14, dtype=np.int32).reshape(2, 7), np.arange(14).reshape(2, 7)[::-1].copy()
TABLES = [noise(20, 32), noise(16, 32), noise(2, 32), ROW, ROW[::-1]]
ANGLES = [np.cos(noise(16, 4)), np.sin(noise(16, 4))]

# The operator, its inputs that vary (in a list) and those that do not, its attributes, and the outputs read.
CASES = [
    ("Attention", [[X], WEIGHTS, BIAS, [LENGTHS]], {"num_heads": 2}),
    ("Attention", [[X], WEIGHTS, BIAS, [FLAGS], None, [noise(1, 4, 7, 7)]], {"num_heads": 4, "scale": 0.2}),
    ("Attention", [[X], WEIGHTS, BIAS, [np.tril(np.ones((2, 7, 7), np.int32))]], {"num_heads": 2}),
    (
        "Attention",
        [[X], WEIGHTS, BIAS],
        {"num_heads": 2, "unidirectional": 1, "qkv_hidden_sizes": [24, 24, 48]},
    ),
    ("MultiHeadAttention", [[X], [SKIP], [X], BIAS, [FLAGS]], {"num_heads": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [[X], [MEMORY], [-MEMORY], None, None, [noise(2, 1, 7, 9)]], {"num_heads": 4}),
    ("MultiHeadAttention", [[X], [noise(2, 2, 9, 16)], [-noise(2, 2, 9, 16)], BIAS], {"num_heads": 2}),
    ("RotaryEmbedding", [[X], [PLACES], *ANGLES], {}),
    ("RotaryEmbedding", [[X], [np.array([3])], *ANGLES], {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [[noise(2, 3, 7, 16)], [PLACES], *ANGLES],
        {"rotary_embedding_dim": 8, "num_heads": 3},
    ),
    ("SkipLayerNormalization", [[X], [SKIP], ROW, -ROW, ROW[::-1]], {"epsilon": 0.1}, [0, 3]),
    ("SkipSimplifiedLayerNormalization", [[X], [SKIP], ROW, -ROW], {"epsilon": 0.1}, [0, 3]),
    ("SimplifiedLayerNormalization", [[X], ROW], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [[IDS], [FLAGS], *TABLES, [FLAGS]], {}, [0, 1, 2]),
    ("EmbedLayerNormalization", [[IDS], [FLAGS], *TABLES, None, [PLACES.astype(np.int32)]], {}, [0, 1]),
    ("Gelu", [[X]], {}),
    ("BiasGelu", [[X], ROW], {}),
    ("FastGelu", [[X], ROW], {}),
    ("QuickGelu", [[X]], {"alpha": 1.5}),
    ("FusedMatMul", [[X], [MEMORY]], {"transB": 1, "alpha": 0.3}),
    ("FusedMatMul", [[noise(5, 2, 7)], [noise(2, 5, 3)]], {"transBatchA": 1, "transA": 1}),
    ("FusedGemm", [[X[0]], WEIGHTS, BIAS], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", [[X], noise(4, 7, 3), noise(4)], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
]


def fused(kind, inputs, attributes, read=(0,)):
    def function(b, *values):
        given = iter(values)
        operands = [next(given) if isinstance(each, list) else each for each in inputs]
        domain = "" if kind == "SimplifiedLayerNormalization" else "com.microsoft"
        node = b.node(kind, operands, attributes, outputs=max(read) + 1, domain=domain)
        return [node.outputs[slot] for slot in read]

    arrays = [each[0] for each in inputs if isinstance(each, list)]
    return model_of(function, *arrays), arrays


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_it_is_restated(case):
    model, arrays = fused(*case)
    wanted = on_onnx_runtime(model, *arrays)
    cleaned = graph.clean(model)
    assert {node.domain for node in cleaned.graph} == {""}
    assert "SimplifiedLayerNormalization" not in {node.op_type for node in cleaned.graph}
    assert_same(on_onnx_runtime(cleaned, *arrays), wanted, 1e-4)


def test_attention_with_a_cache_stays_as_it_is():
    inputs = [[X], WEIGHTS, BIAS, None, [noise(2, 2, 2, 5, 16)]]
    model, _ = fused("Attention", inputs, {"num_heads": 2, "unidirectional": 1}, [0, 1])
    assert [node.op_type for node in graph.clean(model).graph] == ["Attention"]
