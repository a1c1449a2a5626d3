"""The rewrites of `clean`, by the operator at which each pattern ends. The first that applies wins."""

from __future__ import annotations

from tensorkiln.graph.rules import activations as act
from tensorkiln.graph.rules import attention, layers, movement, noops, norms, sequences, upsample
from tensorkiln.graph.sweep import Rule

RULES: dict[str, tuple[Rule, ...]] = {
    "Add": (
        noops.constant_to_the_right,
        noops.neutral_operand,
        layers.fold_shift,
        norms.fold_affine,
        norms.moments_layer_norm,
    ),
    "AveragePool": (layers.explicit_padding, layers.round_down, layers.fold_pad, layers.whole_window),
    "BatchNormalization": (norms.batch_norm,),
    "Cast": (noops.needless_cast,),
    "CastLike": (noops.cast_like,),
    "Clip": (act.clip,),
    "Concat": (movement.concat,),
    "ConcatFromSequence": (sequences.concat,),
    "Conv": (layers.explicit_padding, layers.fold_pad),
    "Div": (noops.neutral_operand, act.gated, layers.fold_scale, norms.layer_norm),
    "Dropout": (noops.dropout,),
    "Expand": (movement.same_shape, movement.constant_expand),
    "Flatten": (movement.same_shape, movement.merge_views),
    "Gemm": (layers.plain_gemm,),
    "Identity": (noops.identity,),
    "LpPool": (layers.explicit_padding,),
    "MatMul": (layers.matmul_to_gemm, attention.scale_the_scores),
    "Max": (noops.single_operand, noops.constant_to_the_right, act.bound, act.leaky_relu),
    "MaxPool": (noops.unread_outputs, layers.explicit_padding, layers.round_down, layers.fold_pad),
    "Mean": (noops.single_operand,),
    "Min": (noops.single_operand, noops.constant_to_the_right, act.bound),
    "Mul": (
        noops.constant_to_the_right,
        noops.neutral_operand,
        act.gated,
        layers.fold_scale,
        norms.fold_affine,
        norms.layer_norm,
    ),
    "Pad": (movement.no_padding,),
    "PRelu": (act.uniform_prelu,),
    "ReduceMean": (layers.global_pool,),
    "Reshape": (
        movement.same_shape,
        movement.constant_reshape,
        movement.pixel_shuffle,
        upsample.from_copies,
        movement.merge_views,
    ),
    "Resize": (movement.constant_resize, upsample.merge),
    "SequenceAt": (sequences.element,),
    "SequenceInsert": (sequences.insert,),
    "SequenceLength": (sequences.length,),
    "Slice": (movement.whole_slice,),
    "Split": (noops.single_output,),
    "SplitToSequence": (sequences.split,),
    "Squeeze": (movement.same_shape, movement.merge_views),
    "Sub": (noops.neutral_operand, layers.fold_shift),
    "Sum": (noops.single_operand, noops.sum_to_adds),
    "Tile": (movement.same_shape,),
    "Transpose": (movement.transpose,),
    "Unsqueeze": (movement.same_shape, movement.merge_views),
    "Where": (noops.settled_where,),
}
