"""The rewrites of `clean`, by the operator at which each pattern ends. The first that applies wins."""

from __future__ import annotations

from tensorkiln.graph.rules import activations as act
from tensorkiln.graph.rules import debris, layers, movement, norms, repeats, sequences
from tensorkiln.graph.sweep import Rule

RULES: dict[str, tuple[Rule, ...]] = {
    "Add": (
        debris.constant_to_the_right,
        debris.neutral_operand,
        layers.fold_shift,
        norms.fold_affine,
        norms.moments_layer_norm,
    ),
    "AveragePool": (layers.explicit_padding, layers.round_down, layers.fold_pad, layers.whole_window),
    "BatchNormalization": (norms.batch_norm,),
    "Cast": (debris.needless_cast,),
    "CastLike": (debris.cast_like,),
    "Clip": (act.clip,),
    "Concat": (movement.concat,),
    "ConcatFromSequence": (sequences.concat,),
    "Conv": (layers.explicit_padding, layers.fold_pad),
    "Div": (debris.neutral_operand, act.gated, layers.fold_scale, norms.layer_norm),
    "Dropout": (debris.dropout,),
    "Expand": (movement.same_shape, movement.constant_expand),
    "Flatten": (movement.same_shape, movement.merge_views),
    "Gemm": (layers.plain_gemm,),
    "Identity": (debris.identity,),
    "LpPool": (layers.explicit_padding,),
    "MatMul": (layers.matmul_to_gemm,),
    "Max": (debris.single_operand, debris.constant_to_the_right, act.bound, act.leaky_relu),
    "MaxPool": (debris.unread_outputs, layers.explicit_padding, layers.round_down, layers.fold_pad),
    "Mean": (debris.single_operand,),
    "Min": (debris.single_operand, debris.constant_to_the_right, act.bound),
    "Mul": (
        debris.constant_to_the_right,
        debris.neutral_operand,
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
        repeats.enlargement,
        movement.merge_views,
    ),
    "Resize": (movement.constant_resize, repeats.merge_enlargements),
    "SequenceAt": (sequences.element,),
    "SequenceInsert": (sequences.insert,),
    "SequenceLength": (sequences.length,),
    "Slice": (movement.whole_slice,),
    "Split": (debris.single_output,),
    "SplitToSequence": (sequences.split,),
    "Squeeze": (movement.same_shape, movement.merge_views),
    "Sub": (debris.neutral_operand, layers.fold_shift),
    "Sum": (debris.single_operand, debris.sum_to_adds),
    "Tile": (movement.same_shape,),
    "Transpose": (movement.transpose,),
    "Unsqueeze": (movement.same_shape, movement.merge_views),
    "Where": (debris.settled_where,),
}
