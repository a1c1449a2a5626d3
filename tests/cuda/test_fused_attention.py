"""ONNX Runtime's attention operators run on the GPU as flash attention, with their caches."""

import numpy as np
import onnx_ir as ir
import pytest

from tensorkiln import graph
from tests.support.fused_operators import CASES, GROUPS, fused
from tests.support.gpu import assert_same, model_of, noise, on_onnx_runtime, running, tasks


def attention_kernels(plan):
    return sum(task.launches[0].tactic.startswith("attention") for task in tasks(plan))


@pytest.mark.parametrize("case", [case for case in CASES if "Attention" in case[0]], ids=lambda case: case[0])
def test_it_is_one_attention_kernel(gpu, case):
    model, arrays = fused(*case)
    with running(graph.clean(model), "fp16") as call:
        assert_same(call(*arrays), on_onnx_runtime(model, *arrays), 3e-2)
        assert attention_kernels(call.plan) == 1


@pytest.mark.parametrize("total_is_input", [False, True])
def test_a_decoder_takes_a_prompt_and_then_a_token_at_a_time(gpu, total_is_input):
    """ONNX Runtime's model builder finds the lengths from the mask."""

    def function(b, x, keys, values, mask, given):
        last = b.cast(b("Sub", b("ReduceSum", mask, [1], keepdims=0), 1), ir.DataType.INT32)
        total = given if total_is_input else b.cast(b("Gather", b("Shape", mask), 1), ir.DataType.INT32)
        inputs = [x, None, None, keys, values, last, total]
        return list(b.node("GroupQueryAttention", inputs, GROUPS, outputs=3, domain="com.microsoft").outputs)

    cache, mask = np.zeros((2, 2, 0, 8), np.float32), np.ones((2, 0), np.int64)
    shapes = [(cache, ["n", "new", 64]), *[(cache, ["n", 2, "past", 8])] * 2, (mask, ["n", "total"])]
    model, caches = model_of(function, *shapes, np.array(0, np.int32)), [cache, cache]
    with running(graph.clean(model)) as call:
        assert attention_kernels(call.plan) == 1
        for total, new in ((5, 5), (6, 1), (7, 1)):
            x = noise(2, total, 64)[:, :new].copy()
            arrays = [x, *caches, np.ones((2, total), np.int64), np.array(total, np.int32)]
            assert_same(found := call(*arrays), on_onnx_runtime(model, *arrays), 1e-4)
            caches = found[1:]
