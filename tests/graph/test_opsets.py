"""Old and new opsets keep their meaning, and ONNX's own cases pass."""

from collections import Counter

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import conformance
from tests.support.graphs import cleaned, noise, operators
from tests.support.samples import model_from

TENSORFLOWS = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'


@pytest.mark.parametrize(
    ("opset", "body", "rank"),
    [
        (7, "y = Softmax(x)", 4),
        (11, "y = LogSoftmax<axis = 2>(x)", 4),
        (11, "y = Softmax<axis = 3>(x)", 4),
        (12, "y = Hardmax<axis = -2>(x)", 4),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", 4),
        (9, 'y = Upsample<mode = "linear">(x, up)', 4),
        (10, "y = Resize(x, mixed)", 4),
        (10, 'y = Resize<mode = "linear">(x, mixed)', 4),
        (11, "y = Resize(x, nothing, nothing, sizes)", 4),
        (11, f'y = Resize<{TENSORFLOWS}, nearest_mode = "floor">(x, nothing, mixed)', 4),
        (7, "y = Clip<min = -0.5>(x)", 4),
        (7, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 1.5>(x)", 4),
        (9, "y = Slice<starts = [1, -3], ends = [100, -1], axes = [1, 3]>(x)", 4),
        (9, "y, places = TopK<k = 2>(x)", 4),
        (11, "a, y = Split<axis = 3, split = [1, 5]>(x)", 4),
        (13, "y, b = Split<axis = 1>(x)", 4),
        (11, "a = Unsqueeze<axes = [0, 2]>(x)  y = Squeeze<axes = [2]>(a)", 5),
        (11, "y = ReduceSum<axes = [1], keepdims = 0>(x)", 3),
        (17, "y = ReduceL2<axes = [-1, 1]>(x)", 4),
        (7, "y = Dropout<ratio = 0.3>(x)", 4),
        (7, "y = BatchNormalization<spatial = 0>(x, each, each, each, each)", 4),
        (9, "y = Scatter<axis = 3>(x, index, update)", 4),
        (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)", 4),
        (16, 'y = GridSample<mode = "bicubic">(x, grid)', 4),
    ],
)
def test_old_operators_keep_their_meaning(opset, body, rank):
    constants = {
        "up": np.float32([1, 1, 2, 3]),
        "mixed": np.float32([1, 1, 0.6, 1.7]),
        "nothing": np.float32([]),
    }
    constants |= {
        "sizes": [3, 4, 7, 7],
        "each": abs(noise(4, 5, 6)),
        "index": [[[[2]]]],
        "update": noise(1, 1, 1, 1),
    }
    constants |= {"boxes": np.float32([[0.5, 1, 4, 3]]), "first": [0], "grid": noise(3, 2, 2, 2)}
    text = f"(float[n, 4, 5, 6] x) => (float[{', '.join('abcde'[:rank])}] y) {{ {body} }}"
    assert cleaned(model_from(text, opset, **constants)).opset_imports == {"": 21}


def test_group_norm_of_opset_18_scales_each_group():
    text = (
        "(float[1, 4, 1] x) => (float[1, 4, 1] y) { y = GroupNormalization<num_groups = 2>(x, scale, bias) }"
    )
    engine = tk.build(model_from(text, 18, scale=np.float32([1, 10]), bias=np.float32([0, 1])), device="cpu")
    np.testing.assert_allclose(
        engine.run(np.float32([[[0], [2], [5], [3]]]))["y"].ravel(), [-1, 1, 11, -9], atol=1e-3
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("half_pixel", [0, 0.25, 0.75, 1]),
        ("align_corners", [0, 1 / 3, 2 / 3, 1]),
        ("asymmetric", [0, 0.5, 1, 1]),
    ],
)
@pytest.mark.parametrize("arguments", [", , sizes", ", scales"])
def test_resize_conventions(mode, expected, arguments):
    """Kind K3."""
    node = f'Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, {arguments})'
    text = f"(float[1, 1, 1, 2] x) => (float[1, 1, 1, 4] y) {{ y = {node} }}"
    engine = tk.build(model_from(text, sizes=[1, 1, 1, 4], scales=np.float32([1, 1, 1, 2])), device="cpu")
    np.testing.assert_allclose(engine.run(np.float32([[[[0, 1]]]]))["y"].ravel(), expected, atol=1e-6)


def test_a_new_opset_comes_down_as_far_as_its_nodes_allow():
    text = (
        "(float[n, 2, 3, 4] x) => (float[n, 2, 3, 4] y) {{ a = Attention(x, x, x)  "
        "b = RMSNormalization(a, scale)  y = {} }}"
    )
    model = cleaned(model_from(text.format("Relu(b)"), 24, scale=noise(4)))
    assert model.opset_imports == {"": 21}
    assert "Softmax" in operators(model)
    kept = model_from(text.format("TensorScatter(b, x)"), 25, scale=noise(4))
    assert cleaned(kept).opset_imports == {"": 24}


@pytest.mark.heavy
def test_onnxs_own_operator_cases():
    verdicts = {
        case.name: (conformance.on_onnx_runtime(case), conformance.on_tensorkiln(case)[0])
        for case in conformance.cases()
    }
    counts = Counter(verdicts.values())
    print(f"(ONNX Runtime, tensorkiln): {dict(counts)}")
    assert counts["right", "right"] >= 0.98 * sum(theirs == "right" for theirs, _ in verdicts.values()) > 1000
    assert [name for name, (_, ours) in verdicts.items() if ours == "wrong"] == []
