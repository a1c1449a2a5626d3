"""How far a contender's outputs are from FP32's."""

import math

import numpy as np
import torch
import torchvision

from benchmarks.speed.workloads import NMS

LEAST_DECIBELS = {"fp32": 60, "fp16": 35, "bf16": 25, "int8": 15, "fp8": 15}
LEAST_FOUND = {"fp32": 0.95, "fp16": 0.8, "bf16": 0.6, "int8": 0.3, "fp8": 0.3}
LEAST_DETECTIONS = 20
# An engine rounds where its plan does, so it must be as close to FP32, and about that close to the plan.
FURTHER_DECIBELS, APART_DECIBELS, FEWER_FOUND = 1, 1, 0.1
EXACT_DECIBELS = 80  # beyond this, the order of FP32 sums is all that differs


def compare(workload, precision, outputs, reference):
    """Gives `passed`, and the figure that decided it: the worst output's SNR, or the share of boxes found."""
    outputs = _tensors(outputs)
    if workload.nms or workload.peer == "detector":
        wanted = reference if workload.nms else _detections(workload, reference)
        return _boxes_found(precision, _detections(workload, outputs), wanted)
    decibels = min(_decibels(*pair) for pair in zip(outputs, reference, strict=True))
    return {"passed": decibels >= LEAST_DECIBELS[precision], "snr_db": round(decibels, 1)}


def compare_with_plan(workload, precision, outputs, planned, reference):
    """As `compare`, with a bar that `planned` sets: the outputs of the engine's own plan, run on the CPU.

    A wrong kernel adds an error that the plan does not have, however coarse the precision is.
    """
    ours, plan = (compare(workload, precision, each, reference) for each in (outputs, planned))
    planned = _tensors(planned)
    apart = compare(workload, precision, outputs, _detections(workload, planned) if workload.nms else planned)
    if "snr_db" in ours:
        key, bar, slack = "snr_db", min(plan["snr_db"], EXACT_DECIBELS), (FURTHER_DECIBELS, APART_DECIBELS)
    else:
        key, bar, slack = "boxes_found", plan["boxes_found"], (FEWER_FOUND, FEWER_FOUND)
    passed = ours["passed"] and ours[key] >= bar - slack[0] and apart[key] >= bar - slack[1]
    return ours | {"passed": passed, f"plan_{key}": plan[key], f"{key}_against_plan": apart[key]}


def _tensors(outputs):
    return [torch.as_tensor(each if torch.is_tensor(each) else np.asarray(each)).cpu() for each in outputs]


def _detections(workload, outputs):
    """Each image's boxes and classes."""
    if not workload.nms:
        return list(zip(outputs[::4], outputs[1::4], strict=True))
    counts, boxes, _, classes = outputs
    return [(boxes[i, :count], classes[i, :count]) for i, count in enumerate(counts.flatten())]


def _decibels(output, reference):
    if output.shape != reference.shape or not output.isfinite().all():
        return -999.0
    noise = torch.linalg.vector_norm(output.float() - reference, dtype=torch.float64).item()
    return 20 * math.log10(
        torch.linalg.vector_norm(reference, dtype=torch.float64).item() / max(noise, 1e-30)
    )


def _boxes_found(precision, found, reference):
    """The share of FP32's best boxes for which there is one of the same class that overlaps by half."""
    hits = []
    for (boxes, classes), (wanted, wanted_classes) in zip(found, reference, strict=True):
        overlaps = torchvision.ops.box_iou(wanted[:LEAST_DETECTIONS], boxes.float()) >= 0.5
        hits += (overlaps & (wanted_classes[:LEAST_DETECTIONS, None] == classes)).any(1).tolist()
    share, fewest = sum(hits) / max(len(hits), 1), min(len(boxes) for boxes, _ in found)
    passed = share >= LEAST_FOUND[precision] and fewest >= LEAST_DETECTIONS
    return {"passed": passed, "boxes_found": round(share, 2), "fewest_detections": fewest}


def suppress(logits, deltas, anchors):
    """Each image's boxes and classes after NMS, from RetinaNet's heads."""
    found = []
    for scores, moves in zip(logits.sigmoid(), deltas, strict=True):
        best, index = scores.flatten().topk(4096)
        index, best = index[best >= NMS["score_threshold"]], best[best >= NMS["score_threshold"]]
        rows, classes = index // scores.shape[1], index % scores.shape[1]
        base, move = anchors[0, rows], moves[rows]
        centred = torch.cat([base[:, :2] + move[:, :2] * base[:, 2:], base[:, 2:] * move[:, 2:].exp()], 1)
        boxes = torchvision.ops.box_convert(centred, "cxcywh", "xyxy")
        kept = torchvision.ops.batched_nms(boxes, best, classes, NMS["iou_threshold"])
        found.append((boxes[kept], classes[kept]))
    return found
