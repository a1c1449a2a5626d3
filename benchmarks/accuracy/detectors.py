"""Trained detectors with default options, judged by pycocotools against their own FP32 detections."""

import contextlib
import io
import time
from importlib.metadata import distribution

import tensorkiln as tk
from benchmarks.tasks import TASKS, files
from tensorkiln.vision.evaluation.coco import result_rows

_LEAST_AP50 = 0.97
_LEAST_SHARE = 0.85
TRUE_SCORE = 0.25
LOWEST_SCORE = 0.05
_CALIBRATION_IMAGES = 128
_TEST_IMAGES = 350

# From the data's folder to the model's file.
MODELS = {
    "yolov8": lambda data: distribution("nudenet").locate_file("nudenet/320n.onnx"),
    **{
        name: lambda data, name=name: data / "models" / TASKS[name].file
        for name in ("yolo-fastest", "fastestdet", "ssd", "ultraface")
    },
}
_OPTIONS = {"yolov8": {"shapes": {"images": (1, 3, 320, 320)}}}


def detections(engine, images, score):
    results = engine.predict(images, score=score)
    return [row for number, result in enumerate(results) for row in result_rows(result, number)]


def ap50_of(objects, found, images):
    """The mean over the classes."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": label} for label in {row["category_id"] for row in objects}],
        "annotations": [
            row | {"id": number, "iscrowd": 0, "area": 1} for number, row in enumerate(objects, start=1)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1]


def measure(name, data, folder, arguments):
    """With no GPU, the plan is compiled for one and its arithmetic is simulated."""
    model, options = MODELS[name](data), _OPTIONS.get(name, {})
    calibration = (files(data / "coco/calib") + files(data / "imagenet/calib"))[:_CALIBRATION_IMAGES]
    images = (files(data / "coco/val") + files(data / "imagenet/val"))[:_TEST_IMAGES]
    (folder / "calibration.txt").write_text("\n".join(map(str, calibration)))
    place = (
        {"device": "simulator", "targets": "sm_86"}
        if arguments.device == "cpu"
        else {"device": arguments.device}
    )
    start = time.perf_counter()
    engine = tk.build(model, calibration=folder / "calibration.txt", **options, **place)
    seconds, share = time.perf_counter() - start, engine.report["int8_mac_fraction"]
    objects = detections(tk.build(model, device="cpu", **options), images, TRUE_SCORE)
    ap50 = ap50_of(objects, detections(engine, images, LOWEST_SCORE), len(images))
    print(
        f"{name:12} AP50 {ap50:.3f} against {len(objects)} of FP32's detections, {share:.1%} in INT8, "
        f"{len(engine.report['accuracy']['moved_to_float'])} layers moved, built in {seconds:.0f} s",
        flush=True,
    )
    return ap50 >= _LEAST_AP50 and share >= _LEAST_SHARE
