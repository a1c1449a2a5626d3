"""What is timed. Each workload becomes one ONNX file, from which we and the peers take the same weights."""

import functools
import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.speed import networks
from tensorkiln.frontends import read_model

NMS = {"score_threshold": 0.05, "iou_threshold": 0.5, "max_output_boxes": 100}


@dataclass(frozen=True)
class Workload:
    """`network` makes a PyTorch module; a workload without one has `source`, which writes a model file."""

    shape: tuple[int, int, int]
    batches: tuple[int, ...]
    network: Callable | None = None
    source: Callable | None = None
    peer: str | None = "graph"  # "graph" translates the ONNX file; "module" and "detector" run `network`
    bytes_in: bool = False
    nms: bool = False

    def inputs(self, count, seed):
        x = networks.pictures(min(count, 32), self.shape, seed)
        x = x.repeat(-(-count // len(x)), 1, 1, 1)[:count]
        return (x * 255).round().byte().permute(0, 2, 3, 1).contiguous() if self.bytes_in else x

    def module(self):
        with torch.no_grad():
            torch.manual_seed(0)
            return self.network().eval()

    def write(self, path, batch):
        """Writes the model for this batch size."""
        if self.source:
            source = read_model(self.source(path), random_weights=True)
            model = source.model
            model.graph.inputs[0].shape = ir.Shape([batch, *self.shape])
            ir.save(model, path)
            return
        module = self.module()
        # Only a detector's code loops over the pictures. The others are traced with one, which is quicker.
        traced = batch if self.peer == "detector" else 1
        dynamic = None if traced == batch else {"x": {0: "batch"}}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.backends.mha.set_fastpath_enabled(False)
            torch.onnx.export(
                module,
                (self.inputs(traced, 0),),
                path,
                input_names=["x"],
                dynamic_axes=dynamic,
                opset_version=18,
                dynamo=False,
            )
        if self.nms:
            _append_nms(path, module.anchors(*self.shape[1:]).numpy())


def _append_nms(path, anchors):
    model = onnx.load(path)
    logits, deltas = (value.name for value in model.graph.output)
    types = {"count": TensorProto.INT32, "boxes": TensorProto.FLOAT, "scores": TensorProto.FLOAT}
    types["classes"] = TensorProto.INT32
    model.graph.initializer.append(numpy_helper.from_array(anchors, "anchors"))
    model.graph.node.append(
        helper.make_node("EfficientNMS_TRT", [deltas, logits, "anchors"], types, box_coding=1, **NMS)
    )
    model.graph.node[-1].attribute.append(helper.make_attribute("score_activation", 1))
    del model.graph.output[:]
    model.graph.output.extend(helper.make_tensor_value_info(name, kind, None) for name, kind in types.items())
    onnx.save(model, path)


def _architecture(name):
    if not (folder := os.environ.get("TENSORKILN_DATA")):
        raise FileNotFoundError(f"Set TENSORKILN_DATA to the folder that holds models/architectures/{name}.")
    return Path(folder) / "models" / "architectures" / name


def _fcn(classes, beside):
    text = _architecture("fcn8s_deploy.prototxt").read_text()
    path = beside.with_suffix(".prototxt")
    path.write_text(re.sub(r"num_output:\s*21\b", f"num_output: {classes}", text))
    return path


WORKLOADS = {
    "resnet50": Workload((3, 224, 224), (1, 8, 128), networks.resnet50),
    "resnet50-uint8": Workload(
        (3, 224, 224), (1, 128), lambda: networks.FromBytes(networks.resnet50()), peer=None, bytes_in=True
    ),
    "yolov4-csp": Workload((3, 512, 512), (8,), source=lambda _: _architecture("yolov4-csp.cfg")),
    "retinanet": Workload((3, 640, 640), (8,), networks.RetinaNetHeads),
    "retinanet-nms": Workload((3, 640, 640), (8,), networks.RetinaNetHeads, peer=None, nms=True),
    "fcn8s-20": Workload((3, 512, 1024), (1,), source=functools.partial(_fcn, 20)),
    "fcn8s-6": Workload((3, 512, 1024), (1,), source=functools.partial(_fcn, 6)),
    "mask-rcnn": Workload((3, 576, 960), (6,), networks.MaskRcnn, peer="detector"),
    "espcn-x2": Workload((1, 540, 960), (1,), networks.espcn_x2),
    "mobilenet-v2": Workload((3, 224, 224), (128,), networks.mobilenet_v2),
    "vit-b-16": Workload((3, 224, 224), (32,), networks.vit_b_16, peer="module"),
}


@dataclass(frozen=True)
class Case:
    """A workload at one batch size, and the folder that holds its files."""

    name: str
    batch: int
    folder: Path

    def __str__(self):
        return f"{self.name}:{self.batch}"

    @property
    def workload(self):
        return WORKLOADS[self.name]

    @property
    def model(self):
        return self.folder / f"{self.name}-{self.batch}.onnx"

    def engine(self, precision):
        return self.folder / f"{self.name}-{self.batch}-{precision}.kiln"

    @property
    def calibration(self):
        return self.model.with_suffix(".npy")

    def write(self):
        """Writes the model, and last the calibration data, which shows that both are whole."""
        self.workload.write(self.model, self.batch)
        count = 16 if math.prod(self.workload.shape) < 200_000 else max(min(self.batch, 8), 4)
        np.save(self.calibration, self.workload.inputs(count, 1).numpy())
