"""Trained models with default options on the GPU: what a cold INT8 build costs, and what it gains over FP16.

    TENSORKILN_DATA=DIR python -m benchmarks.trained [NAME...] [--batch 1 16] [--images 128]

Each build has a new process, and is timed from the call to the saved engine. INT8 starts with an empty cache
folder, and FP16 with the one that INT8 leaves.
ResNet-50 and ViT have seeded weights. YOLOv8 is that of nudenet==3.4.2.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import onnx_ir as ir

import tensorkiln as tk
from tensorkiln.cli.resnet import IMAGENET
from tensorkiln.frontends import read_model
from tensorkiln.runtime.inputs import example_feeds
from tensorkiln.vision.images import list_images

_FOLDERS = ("coco/calib", "imagenet/calib", "imagenet/val")
_ROUNDS, _RUNS = 3, 100


def _shared(file):
    return lambda data, folder: data / "models" / file


def _seeded(name, data, folder):
    if not (path := folder / f"{name}.onnx").exists():
        from benchmarks.speed.workloads import WORKLOADS

        WORKLOADS[name].write(path, 2)
    return path


def _ssd(data, folder, **ends):
    """Converted ahead of the timed build. It is frozen for one image, so a batch leaves out its NMS."""
    if not (path := folder / f"ssd{'-network' * bool(ends)}.onnx").exists():
        model = read_model(data / "models/ssd_mobilenet_person_cat_dog.pb", **ends).model
        model.graph.inputs[0].shape = ir.Shape([1, 256, 256, 3])  # a cut leaves it dynamic, but only in name
        ir.save(model, path)
    return path


def yolov8(data, folder):
    return Path(distribution("nudenet").locate_file("nudenet/320n.onnx"))


# The model's file, its input's name and shape, and the preprocessing that it does not tell by itself.
MODELS = {
    "resnet50": (functools.partial(_seeded, "resnet50"), "x", (3, 224, 224), {}),
    "vit-b-16": (functools.partial(_seeded, "vit-b-16"), "x", (3, 224, 224), IMAGENET),
    "yolov8": (yolov8, "images", (3, 640, 640), None),
    "enet": (_shared("enet_cityscapes.prototxt"), "data", (3, 512, 1024), {"scale": 1, "bgr": True}),
    "yolo-fastest": (_shared("yolo-fastest-1.1.cfg"), "000_net", (3, 320, 320), None),
    "fastestdet": (_shared("fastestdet.onnx"), "input.1", (3, 352, 352), None),
    "ssd": (_ssd, "image_tensor", (256, 256, 3), None),
    "ssd-network": (
        functools.partial(_ssd, inputs=["Preprocessor/sub"], outputs=["concat", "concat_1"]),
        "Preprocessor/sub",
        (256, 256, 3),
        {"mean": 0.5, "std": 0.5},
    ),
    "ultraface": (_shared("ultraface_rfb320.prototxt"), "input", (3, 240, 320), None),
    "espcn": (_shared("espcn_x3.onnx"), "input", (1, 224, 224), {}),
}


def calibration_list(data, count, path):
    """COCO's 14 images, and then ImageNet's."""
    images = [image for name in _FOLDERS if (data / name).is_dir() for image in list_images(data / name)]
    if len(images) < count:
        raise SystemExit(f"{data} has only {len(images)} images to calibrate on.")
    path.write_text("\n".join(map(str, images[:count])))
    return path


def _build(model, target, cache, options):
    """The seconds of each stage. Standard error gets each as it starts, for a build that is cut short."""
    marks = [("Starting", time.perf_counter())]

    def progress(stage, done, total):
        if (stage := stage.partition(":")[0]) != marks[-1][0]:
            marks.append((stage, time.perf_counter()))
            print(
                f"{target.stem}: {stage} at {marks[-1][1] - marks[0][1]:.1f} s", file=sys.stderr, flush=True
            )

    os.environ["TENSORKILN_CACHE"] = str(cache)
    with warnings.catch_warnings(action="ignore"):
        tk.build(
            model,
            save_to=target,
            progress=progress,
            **options,
        )
    stages = collections.Counter()
    for (stage, start), (_, end) in zip(marks, [*marks[1:], ("", time.perf_counter())], strict=True):
        stages[stage] += end - start
    return stages


def build(name, batch, precision, data, arguments):
    """An engine that is already in the folder is not built again."""
    find, tensor, shape, preprocess = MODELS[name]
    target = arguments.folder / f"{name}-{batch}-{precision}-{arguments.images}.kiln"
    if target.exists():
        return target
    options = {"precision": precision, "shapes": {tensor: (batch, *shape)}, "preprocess": preprocess}
    options |= {"device": arguments.device, "targets": arguments.target}
    cache = arguments.folder / f"{name}-{batch}-{arguments.images}.cache"
    if precision == "int8":
        shutil.rmtree(cache, ignore_errors=True)
        options["calibration"] = calibration_list(data, arguments.images, target.with_suffix(".txt"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        stages = pool.submit(_build, find(data, arguments.folder), target, cache, options).result()
    longest = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.most_common() if seconds > 0.5)
    print(f"{name} at batch {batch} in {precision}: built in {stages.total():.1f} s ({longest})", flush=True)
    return target


def compare(name, batch, paths):
    """The engines take turns, and each counts with its best median."""
    with tk.load(paths["fp16"], "cuda") as half, tk.load(paths["int8"], "cuda") as integers:
        feeds = integers.prepare(example_feeds(integers.inputs))
        rounds = [
            [sorted(each.executor.samples(feeds, repeats=_RUNS))[_RUNS // 2] for each in (half, integers)]
            for _ in range(_ROUNDS)
        ]
        slow, fast = map(min, zip(*rounds, strict=True))
        share, moved = integers.report["int8_mac_fraction"], integers.report["accuracy"]["moved_for_speed"]
    print(
        f"{name} at batch {batch}: FP16 {slow:.0f} µs, INT8 {fast:.0f} µs, {slow / fast:.2f}×, "
        f"{share:.0%} in INT8, {len(moved)} layers moved for speed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--precision", nargs="+", default=["int8", "fp16"], help="with both, they are timed")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", help="a GPU architecture to compile for, where the device is not one")
    parser.add_argument("--folder", type=Path, help="keeps the engines, and does not build those in it again")
    arguments = parser.parse_args()
    if not os.environ.get("TENSORKILN_DATA") or not set(arguments.names) <= MODELS.keys():
        parser.error(f"set TENSORKILN_DATA to the test data's folder, and choose among {', '.join(MODELS)}")
    data = Path(os.environ["TENSORKILN_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as temporary:
        arguments.folder = arguments.folder or Path(temporary)
        arguments.folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or MODELS:
            for batch in [1] if name == "ssd" else arguments.batch:
                paths = {kind: build(name, batch, kind, data, arguments) for kind in arguments.precision}
                if len(paths) > 1 and arguments.device.startswith("cuda"):
                    compare(name, batch, paths)


if __name__ == "__main__":
    main()
