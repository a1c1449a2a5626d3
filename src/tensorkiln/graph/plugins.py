"""TensorRT's plugin operators, which some exporters write into ONNX files, restated in standard operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import recipes
from tensorkiln.graph.build import Builder
from tensorkiln.graph.infer import misfit
from tensorkiln.graph.query import attribute, dims, operand, operands, rank
from tensorkiln.graph.sweep import Replacement
from tensorkiln.runtime.operators import find_operator


def _setting(node: ir.Node, name: str, default: float | None = None) -> float:
    """Exporters write a plugin's field as a number, or as a list of one."""
    value = attribute(node, name, default)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, int | float) or not np.isfinite(value):
        raise misfit(node, f"its attribute {name!r} is {'missing' if value is None else 'not a number'}")
    return value


def _just_below(number: float) -> float:
    """The plugin's comparisons include the threshold, and ONNX's do not."""
    return float(np.nextafter(np.float32(number), np.float32(-np.inf)))


def _boxes_and_scores(node: ir.Node, b: Builder) -> tuple[ir.Value, ir.Value]:
    if len(operands(node)) < 2 or len(node.outputs) != 4:
        raise misfit(node, "it takes boxes and scores, and has four outputs")
    boxes, scores = (b("Cast", value, to=int(ir.DataType.FLOAT)) for value in operands(node)[:2])
    scores = b("Squeeze", scores, [3]) if rank(scores) == 4 else scores
    if (
        rank(boxes) not in (3, 4)
        or rank(scores) != 3
        or (isinstance(last := (dims(boxes) or ())[-1], int) and last != 4)
    ):
        raise misfit(
            node,
            "it takes boxes of [batch, boxes, 4] or [batch, boxes, classes, 4], and scores of [batch, "
            "boxes, classes]",
        )
    return boxes, scores


def _kept(node: ir.Node, name: str, default: int | None = None) -> int:
    if (count := int(_setting(node, name, default))) < 1:
        raise misfit(node, f"its attribute {name!r} is {count}")
    return count


def _efficient_nms(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    boxes, scores = _boxes_and_scores(node, b)
    centred = _setting(node, "box_coding", 0) == 1
    if (anchors := operand(node, 2)) is not None:
        anchors = b("Cast", anchors, to=int(ir.DataType.FLOAT))
        anchors = b("Unsqueeze", anchors, [-2]) if rank(boxes) == 4 and rank(anchors) != 4 else anchors
        if centred:
            boxes = recipes.apply_deltas(b, boxes, *recipes.halves(b, anchors))
        else:
            boxes = b("Add", boxes, anchors)
    elif centred:
        boxes = recipes.corners(b, *recipes.halves(b, boxes))
    rule = recipes.Suppression(
        keep=_kept(node, "max_output_boxes", 100),
        score_above=_just_below(_setting(node, "score_threshold", 0.5)),
        overlap_above=_just_below(_setting(node, "iou_threshold", 0.5)),
        background=int(_setting(node, "background_class", -1)),
        across_classes=bool(_setting(node, "class_agnostic", 0)),
    )
    found = recipes.suppress(
        b, boxes, b("Sigmoid", scores) if _setting(node, "score_activation", 0) else scores, rule
    )
    results = (b("CastLike", value, node.inputs[0]) for value in (found.boxes, found.scores))
    return [found.count(b, keepdims=True), *results, b("Cast", found.classes, to=int(ir.DataType.INT32))]


def _batched_nms(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    rule = recipes.Suppression(
        keep=_kept(node, "keepTopK"),
        score_above=_setting(node, "scoreThreshold"),
        overlap_above=_setting(node, "iouThreshold"),
        candidates=max(0, int(_setting(node, "topK", 0))),
        background=int(_setting(node, "backgroundLabelId", -1)),
        inclusive_sides=not _setting(node, "isNormalized", 1) and bool(_setting(node, "caffeSemantics", 1)),
    )
    found = recipes.suppress(b, *_boxes_and_scores(node, b), rule)
    boxes = b("Clip", found.boxes, 0.0, 1.0) if _setting(node, "clipBoxes", 1) else found.boxes
    results = (b("CastLike", value, node.inputs[0]) for value in (boxes, found.scores, found.labels(b)))
    return [found.count(b, keepdims=node.op_type == "BatchedNMSDynamic_TRT"), *results]


def _resize_nearest(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    if (scale := float(_setting(node, "scale"))) <= 0:
        raise misfit(node, f"its scale is {scale}")
    return [recipes.enlarge(b, operands(node)[0], [scale, scale])]


PLUGINS: dict[str, Callable[[ir.Node, Builder], Sequence[ir.Value]]] = {
    "BatchedNMS_TRT": _batched_nms,
    "BatchedNMSDynamic_TRT": _batched_nms,
    "EfficientNMS_TRT": _efficient_nms,
    "ResizeNearest_TRT": _resize_nearest,
}


def expand_plugin(node: ir.Node, b: Builder) -> Replacement:
    """Any domain will do, as in TensorRT. The user's own operator of the same name comes first."""
    if node.op_type not in PLUGINS or find_operator(node.domain, node.op_type) is not None:
        return None
    return PLUGINS[node.op_type](node, b)
