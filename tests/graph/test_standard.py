"""What the ONNX standard allows or defines, where ONNX Runtime or onnx-ir differs from it."""

import numpy as np
import onnx.parser
import pytest

import tensorkiln as tk
from tests.support.graphs import noise


def built(opsets, text):
    return tk.build(
        onnx.parser.parse_model(f"<ir_version: 11, opset_import: [{opsets}]> {text}"),
        device="cpu",
        precision="fp32",
    )


def with_function(body, opset):
    graph = "g(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = local.f(x) }"
    function = f'<domain: "local", opset_import: ["": {opset}]> f(a) => (b) {{ b = {body}(a) }}'
    return built('"": 18, "local": 1', f"{graph} {function}")


def test_a_function_may_import_another_opset_in_which_its_operators_are_the_same():
    x = noise(2, 3, 4)
    np.testing.assert_array_equal(with_function("Relu", 15).run(x)["y"], np.maximum(x, 0))
    with pytest.raises(tk.ModelError, match="cannot be inlined"):
        with_function("Softmax", 11)


POOLED = {
    "MaxPool<": lambda taps: np.nanmax(taps, 0),
    "AveragePool<": lambda taps: np.nanmean(taps, 0),
    "AveragePool<count_include_pad = 1, ": lambda taps: np.nansum(taps, 0) / len(taps),
    "LpPool<": lambda taps: np.sqrt(np.nansum(taps**2, 0)),
}


@pytest.mark.parametrize("pool", POOLED)
@pytest.mark.parametrize(("dilation", "mode", "before"), [(3, "UPPER", 1), (3, "LOWER", 2), (2, "UPPER", 1)])
def test_same_padding_counts_a_pools_dilation(pool, dilation, mode, before):
    node = f'{pool}kernel_shape = [2], dilations = [{dilation}], auto_pad = "SAME_{mode}">'
    engine = built('"": 19', f"g(float[1, 2, 9] x) => (float[1, 2, 9] y) {{ t = Neg(x) y = {node}(t) }}")
    x = noise(1, 2, 9)
    padded = np.pad(-x, [(0, 0), (0, 0), (before, dilation - before)], constant_values=np.nan)
    wanted = POOLED[pool](np.stack([padded[..., :9], padded[..., dilation:]]))
    np.testing.assert_allclose(engine.run(x)["y"], wanted, 1e-5, 1e-6)
    assert engine.report["check"]["status"] == "passed"


def test_causal_attention_gives_its_masked_scores():
    node = 'y, "", "", s = Attention<is_causal = 1, qk_matmul_output_mode = 2>(x, x, x)'
    engine = built(
        '"": 23', f"g(float[1, 2, 4, 8] x) => (float[1, 2, 4, 8] y, float[1, 2, 4, 4] s) {{ {node} }}"
    )
    x = noise(1, 2, 4, 8)
    wanted = np.where(np.tri(4, dtype=bool), x @ x.swapaxes(2, 3) / np.sqrt(8), -np.inf)
    np.testing.assert_allclose(engine.run(x)["s"], wanted, 1e-5, 1e-6)
    assert engine.report["check"]["status"] == "passed"
