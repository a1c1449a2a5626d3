"""Models of one of ONNX Runtime's fused operators."""

import numpy as np

from tests.support.gpu import model_of, noise

X, SKIP, ROW = noise(2, 7, 32), noise(7, 2, 32).reshape(2, 7, 32), noise(32)
WEIGHTS, BIAS, MEMORY = noise(32, 96) / 4, noise(96), noise(2, 9, 32)
LENGTHS = np.array([7, 3], np.int32)
FLAGS = (np.arange(7) < LENGTHS[:, None]).astype(np.int32)
IDS, PLACES = np.arange(14, dtype=np.int32).reshape(2, 7), np.arange(14).reshape(2, 7)[::-1].copy()
TABLES = [noise(20, 32), noise(16, 32), noise(2, 32), ROW, ROW[::-1]]
ANGLES = [np.cos(noise(16, 4)), np.sin(noise(16, 4))]
KEYS, VALUES, PAST = X[..., 3:19], SKIP[..., :16], noise(2, 2, 2, 5, 16)
GROUPS = {"num_heads": 4, "kv_num_heads": 2}


def grouped(lengths, room=None, new=7, packed=False, more=(), **attributes):
    """GroupQueryAttention on `new` tokens, after which the sequences have `lengths`."""
    parts = [x[: len(lengths), :new] for x in (X, KEYS, VALUES)]
    if "do_rotary" in attributes:  # which takes heads of 16
        parts = [np.concatenate([x, x[..., ::-1]], axis=2) for x in parts]
    depth = parts[0].shape[2] // 4
    given = [[np.concatenate(parts, axis=2)], None, None] if packed else [[x] for x in parts]
    past = [None] * 2 if room is None else [[x] for x in noise(2, len(lengths), 2, room, depth)]
    sizes = [[np.array(lengths, np.int32) - 1], np.array(max(lengths), np.int32)]
    return "GroupQueryAttention", [*given, *past, *sizes, *more], GROUPS | attributes, [0, 1, 2]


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
    ("Attention", [[X], WEIGHTS, BIAS, None, [PAST]], {"num_heads": 2, "unidirectional": 1}, [0, 1]),
    (
        "MultiHeadAttention",
        [[X], [SKIP], [X], BIAS, None, [noise(1, 2, 7, 12)], [PAST[0]], [PAST[1]]],
        {"num_heads": 2, "unidirectional": 1},
        [0, 1, 2],
    ),
    grouped([7, 7]),
    grouped([7, 7], packed=True, local_window_size=3, softcap=2.0, scale=0.5),
    grouped([7, 7], room=9),
    grouped([6, 3], room=5, new=1),
    grouped([6, 3], room=8, new=1, local_window_size=2),
    grouped([8], room=5, new=3, more=[None, None, None, [noise(1, 4, 3, 8)]]),
    grouped([7, 7], room=0, more=[np.cos(noise(16, 8)), np.sin(noise(16, 8))], do_rotary=1),
    grouped(
        [6, 3], 8, 1, more=[np.cos(noise(16, 8)), np.sin(noise(16, 8))], do_rotary=1, rotary_interleaved=1
    ),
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
