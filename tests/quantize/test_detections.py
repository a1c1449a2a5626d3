"""The guard judges a detector by its detections, and spends a bounded share of the speed on them."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from tensorkiln.engine.progress import silent
from tensorkiln.quantize.accuracy.detections import ap50
from tensorkiln.quantize.accuracy.guard import Guard
from tensorkiln.quantize.accuracy.metrics import Tally, Verdict
from tensorkiln.quantize.accuracy.output_parts import Part
from tensorkiln.quantize.network import survey
from tensorkiln.vision.results import Result
from tests.support.quantization import Net, build, images

SIDE = 32
DATA = images(48, 3, SIDE, SIDE)


def found(*rows):
    """Each row is the left edge of a square of 10, its score and its class."""
    lefts, scores, labels = np.float32(rows).reshape(-1, 3).T
    return Result(lefts[:, None] * [1, 0, 1, 0] + [0, 0, 10, 10], scores, labels.astype(int))


TRUTH = found((0, 0.9, 0), (20, 0.6, 1), (40, 0.2, 0))


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([(1, 0.8, 0), (22, 0.2, 1), (40, 0.15, 0)], 1),
        ([(0, 0.9, 0), (20, 0.6, 0)], 1 / 2),  # another class
        ([(0, 0.9, 0), (24, 0.6, 1)], 1 / 2),  # too little overlap
        ([(0, 0.9, 0), (1, 0.8, 0), (20, 0.6, 1)], (1 + 2 / 3) / 2),  # the same object twice
        ([(40, 0.95, 0), (0, 0.9, 0), (20, 0.6, 1)], 2 / 3),  # a doubtful one has become the best
        ([], 0),
    ],
)
def test_average_precision(rows, wanted):
    assert ap50([TRUTH, found()], [found(*rows), found()]) == pytest.approx(wanted)


def detector(bias=-3.0, gains=3, closeness=0):
    """A box and two scores for each of 16 cells, in YOLOv8's layout.

    With `closeness`, the scores pass through the difference of two channels that are nearly equal.
    """
    net = Net("n", 3, SIDE, SIDE)
    x = net.relu("r1", net.conv("c1", net.op("Sub", net.x, 0.5), 3, 16, strides=[2, 2]))
    x = net.relu("r2", net.conv("c2", x, 16, 32, strides=[2, 2]))
    x = net.relu("r3", net.conv("c3", x, 32, 32, strides=[2, 2]))
    centres = np.indices((4, 4), np.float32)[None] * 8 + 4
    sizes = net.op("Add", net.op("Sigmoid", net.conv("sizes", x, 32, 2)), 6.0)
    boxes = net.op("Add", net.op("Sigmoid", net.conv("shifts", x, 32, 2)), centres), sizes
    if closeness:
        shared, own = net.weights(2, 32, 1, 1), net.weights(2, 32, 1, 1) * gains / closeness
        pairs = net.named("pairs", net.op("Conv", x, np.concatenate([shared + own, shared])))
        difference = np.float32(np.hstack([np.eye(2), -np.eye(2)]) * closeness)[..., None, None]
        logits = net.named("logits", net.op("Conv", pairs, difference, np.float32([bias] * 2)))
    else:
        logits = net.conv("logits", x, 32, 2, gains=gains, bias=[bias] * 2)
    return net.model(
        y=net.op("Reshape", net.op("Concat", *boxes, net.op("Sigmoid", logits), axis=1), [0, 6, -1])
    )


def measures(engine):
    return {row["measure"]: row["value"] for row in engine.report["accuracy"]["outputs"]}


def test_a_detector_whose_detections_hold_stays_in_int8():
    model = detector(bias=-2, gains=8, closeness=20)
    by_scores, by_detections = build(model, DATA), build(model, DATA, head="yolov8")
    assert "AP50 lost" not in measures(by_scores)
    assert by_scores.report["accuracy"]["moved_to_float"]
    assert measures(by_detections)["AP50 lost"] <= 0.02 and measures(by_detections)["score error"] > 0.025
    assert by_detections.report["int8_mac_fraction"] == 1


def test_the_layer_that_loses_detections_moves():
    model = detector(bias=-2, gains=8, closeness=600)
    engine = build(model, DATA, head="yolov8")
    assert "logits" in engine.report["accuracy"]["moved_to_float"]
    assert engine.report["int8_mac_fraction"] > 0.95
    others = images(32, 3, SIDE, SIDE, seed=5)

    def detections(engine):
        return engine.head.with_settings(score=0.1).decode(engine.run(others), [(SIDE, SIDE)] * len(others))

    truth = detections(build(model, head="yolov8"))
    assert ap50(truth, detections(engine)) > 0.97
    assert ap50(truth, detections(build(model, DATA, head="yolov8", max_drop=1))) < 0.85


@pytest.mark.parametrize("bias", [-30, 12], ids=["no objects", "all classes tie at 1"])
def test_the_scores_decide_where_detections_would_say_nothing(bias):
    assert "AP50 lost" not in measures(build(detector(bias=bias), DATA, head="yolov8"))


def test_a_head_that_cannot_read_the_outputs_leaves_the_scores_to_decide():
    with pytest.warns(tk.KilnWarning, match="cannot read the outputs.*no detections"):
        engine = build(detector(), DATA, head="yolov8:keypoints=[17,3]")
    assert "score error" in measures(engine) and "AP50 lost" not in measures(engine)


def test_a_mask_seven_pixels_wide_is_not_taken_for_detections():
    net = Net("n", 3, 6, 7)
    heat = net.op("Sigmoid", net.conv("c", net.x, 3, 1))
    assert build(net.model(y=heat), images(48, 3, 6, 7)).head is None


def test_samples_with_objects_join_those_that_are_judged():
    scores = build(detector(bias=0)).run(DATA)["y"][:, 4:].max(axis=1)
    last = np.sort(scores, axis=None)[-40]  # so that all the samples together have 40 objects
    engine = build(detector(bias=np.log((1 - last) / last / 3)), DATA, head="yolov8", max_drop=1)
    assert 16 < engine.report["accuracy"]["samples"] < len(DATA)


def test_squeezed_confidences_are_caught_though_every_detection_holds():
    scores = np.linspace(0, 1, 200, dtype=np.float32)[None]
    verdict = verdict_of(scores, np.minimum(scores, 0.8 + scores / 100)).with_ap50(1.0, 100)
    assert not verdict.within_limits and "confidence lost" in verdict.describe()


def verdict_of(scores, results):
    tally = Tally(Part("y", "scores", chances=True))
    tally.add(scores, results)
    return Verdict(list(tally.findings()))


def test_one_stray_score_that_changes_no_detection_moves_no_layer():
    scores = np.linspace(0.01, 0.8, 2000, dtype=np.float32)[None]
    verdict = verdict_of(scores, np.where(scores == scores.min(), 0.7, scores))
    assert not verdict.within_limits
    assert verdict.with_ap50(1.0, 100).on_aim
    assert not verdict.with_ap50(1.0, 100).against(0.5).within_limits


def test_scores_that_are_all_far_off_are_caught_though_every_detection_holds():
    scores = np.linspace(0.01, 0.8, 2000, dtype=np.float32)[None]
    verdict = verdict_of(scores, scores / 2).with_ap50(1.0, 100)
    assert not verdict.within_limits and "typical score error" in verdict.describe()


def test_too_few_objects_cannot_show_that_the_aim_is_met():
    scores = np.linspace(0.01, 0.8, 2000, dtype=np.float32)[None]
    verdict = verdict_of(scores, scores + 0.04)
    assert verdict.with_ap50(1.0, 50).on_aim
    assert verdict.with_ap50(1.0, 49).within_limits and not verdict.with_ap50(1.0, 49).on_aim


@pytest.mark.parametrize("head", ["detr", "rt-detr"])
def test_boxes_from_a_sigmoid_are_not_taken_for_scores(head):
    net = Net("n", 3, SIDE, SIDE)
    x = net.relu("r1", net.conv("c1", net.op("Sub", net.x, 0.5), 3, 16, strides=[8, 8]))

    def rows(name, columns):
        flat = net.op("Reshape", net.conv(name, x, 16, columns, gains=3), [0, columns, -1])
        return net.op("Transpose", flat, perm=[0, 2, 1])

    model = net.model(logits=rows("classes", 6), boxes=net.op("Sigmoid", rows("places", 4)))
    measured = {}
    for row in build(model, DATA, head=head).report["accuracy"]["outputs"]:
        measured.setdefault(row["output"], set()).add(row["measure"])
    assert "score error" in measured["logits"] and "relative error" not in measured["logits"]
    assert "relative error" in measured["boxes"] and "score error" not in measured["boxes"]


def test_boxes_of_no_detection_keep_only_their_limit():
    def verdict(error):
        tally = Tally(Part("y", "boxes"))
        tally.add(np.ones((1, 9, 4)), np.full((1, 9, 4), 1 + error))
        return Verdict(list(tally.findings()))

    assert verdict(0.15).with_ap50(1.0, 100).on_aim and not verdict(0.15).with_ap50(1.0, 49).on_aim
    assert not verdict(0.25).with_ap50(1.0, 100).within_limits


@pytest.mark.parametrize(
    ("ap50s", "count"),
    [((0.985, 0.995), 2), ((0.97, 0.995), 3), ((0.985, 0.985), 3)],
    ids=["the smaller holds", "the smaller misses", "nothing to spare"],
)
def test_a_smaller_allowance_is_tried_only_with_ap50_to_spare(ap50s, count):
    net = Net(1, 8, 4, 4)
    x = functools.reduce(lambda x, number: net.conv(f"c{number}", x, 8, 8), range(21), net.x)
    network = survey(ir.from_proto(net.model(y=x)), None)
    units = network.by_input(frozenset(network.layers))
    guard = Guard(network, "int8", units, None, None, None, None, None, silent)
    vars(guard)["_ranking"] = [(unit, 0.5**place) for place, unit in enumerate(units)]
    scores = np.linspace(0.01, 0.8, 2000, dtype=np.float32)[None]
    for first, ap50_then in zip((0, 2, 3), (0.9, *ap50s), strict=True):
        verdict = verdict_of(scores, scores + 0.04).with_ap50(ap50_then, 100)
        guard.verdicts[frozenset().union(*units[:first])] = verdict
    assert guard.approach(frozenset()) == frozenset().union(*units[:count])
