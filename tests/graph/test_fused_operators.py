"""ONNX Runtime's fused operators become standard ones, which give its own results."""

import pytest

from tensorkiln import graph
from tests.support.fused_operators import CASES, fused, grouped
from tests.support.gpu import assert_same, on_onnx_runtime


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_it_is_restated(case):
    model, arrays = fused(*case)
    wanted = on_onnx_runtime(model, *arrays)
    cleaned = graph.clean(model)
    assert {node.domain for node in cleaned.graph} == {""}
    assert "SimplifiedLayerNormalization" not in {node.op_type for node in cleaned.graph}
    assert_same(on_onnx_runtime(cleaned, *arrays), wanted, 1e-4)


def test_what_does_not_fit_stays_as_it_is():
    model, _ = fused(*grouped([7, 7], smooth_softmax=1))
    assert [node.op_type for node in graph.clean(model).graph] == ["GroupQueryAttention"]
