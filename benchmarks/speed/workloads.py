"""What is timed. Each workload becomes one ONNX file, from which we and the peers take the same weights."""

import contextlib
import copy
import functools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.speed import architectures, networks, transformer_networks
from tensorkiln.frontends import read_model

DISTINCT = 32
NMS = {"score_threshold": 0.05, "iou_threshold": 0.5, "max_output_boxes": 100}


@dataclass(frozen=True)
class Workload:
    """`network` makes a PyTorch module; a workload without one has `source`, which writes a model file."""

    shape: tuple[int, ...]
    network: Callable | None = None
    source: Callable | None = None
    peer: str | None = "graph"  # "graph" translates the ONNX file; "module" and "detector" run `network`
    bytes_in: bool = False
    nms: bool = False
    tokens: int = 0  # the size of the vocabulary, where the input is token numbers

    def inputs(self, count, seed, device="cpu"):
        """A large batch repeats its first `DISTINCT` images."""
        if self.tokens:
            random = torch.Generator().manual_seed(seed)
            rows = torch.randint(self.tokens, (min(count, DISTINCT), *self.shape), generator=random)
            return repeated(rows.to(device), count)
        x = networks.random_images(min(count, DISTINCT), self.shape, seed).to(device)
        x = (x * 255).round().byte().permute(0, 2, 3, 1) if self.bytes_in else x
        return repeated(x, count).contiguous()

    def module(self):
        return copy.deepcopy(_seeded(self.network))

    def traced_batch(self, batch):
        """Only a detector's code loops over the images. The others are traced with just one."""
        return batch if self.peer == "detector" else 1

    def write(self, path, batch):
        if self.source:
            ir.save(read_model(self.source(path), random_weights=True).model, path)
            return
        x = self.inputs(self.traced_batch(batch), 0)
        on_gpu = False
        if len(x) > 1 and torch.cuda.is_available():
            with contextlib.suppress(RuntimeError):  # some releases mix devices as they export
                _export(self.module().cuda(), x.cuda(), batch, path)
                on_gpu = True
        if not on_gpu:
            _export(self.module(), x, batch, path)
        if self.nms:
            _append_nms(path, self.module().anchors(*self.shape[1:]).numpy())


def _export(module, x, batch, path):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.backends.mha.set_fastpath_enabled(False)
        torch.onnx.export(
            module,
            (x,),
            path,
            input_names=["x"],
            dynamic_axes=None if len(x) == batch else {"x": {0: "batch"}},
            opset_version=18,
            do_constant_folding=False,
            dynamo=False,
        )


@functools.cache
def _seeded(network):
    with torch.no_grad():
        torch.manual_seed(0)
        return network().eval()


def repeated(rows, count):
    return rows if len(rows) == count else torch.cat([rows] * -(-count // len(rows)))[:count]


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


def _classifier(library, name, side=224, peer="module"):
    return Workload((3, side, side), functools.partial(library, name), peer=peer)


WORKLOADS = {
    "resnet50": Workload((3, 224, 224), networks.resnet50),
    "resnet50-uint8": Workload(
        (3, 224, 224), lambda: networks.FromBytes(networks.resnet50()), peer=None, bytes_in=True
    ),
    "yolov4-csp": Workload((3, 512, 512), source=lambda _: _architecture("yolov4-csp.cfg")),
    "retinanet": Workload((3, 640, 640), networks.RetinaNetHeads),
    "retinanet-nms": Workload((3, 640, 640), networks.RetinaNetHeads, peer=None, nms=True),
    "fcn8s-20": Workload((3, 512, 1024), source=functools.partial(_fcn, 20)),
    "fcn8s-6": Workload((3, 512, 1024), source=functools.partial(_fcn, 6)),
    "mask-rcnn": Workload((3, 576, 960), networks.MaskRcnn, peer="detector"),
    "espcn-x2": Workload((1, 540, 960), networks.espcn_x2),
    "mobilenet-v2": _classifier(networks.from_torchvision, "mobilenet_v2", peer="graph"),
    "vit-b-16": Workload((3, 224, 224), networks.vit_b_16, peer="module"),
    "crnn": Workload((3, 32, 320), architectures.Crnn, peer="module"),
    "image-decoder": Workload((4, 64, 64), architectures.image_decoder, peer="module"),
    "unet-3d": Workload((1, 96, 96, 96), architectures.UNet3d, peer="module"),
    "convnext-t": Workload((3, 224, 224), networks.convnext_tiny, peer="module"),
    "efficientnet-b0": _classifier(networks.from_torchvision, "efficientnet_b0"),
    "resnext50": _classifier(networks.from_torchvision, "resnext50_32x4d", peer="graph"),
    "mobilenet-v3": _classifier(networks.from_torchvision, "mobilenet_v3_large"),
    "densenet121": _classifier(networks.from_torchvision, "densenet121"),
    "regnety-016": _classifier(networks.from_timm, "regnety_016"),
    "xception41": _classifier(networks.from_timm, "xception41", side=299),
    "bert-base": Workload((128,), transformer_networks.bert_base, peer="module", tokens=30522),
    "dinov2-s": Workload((3, 518, 518), transformer_networks.dinov2_small, peer="module"),
    "whisper-tiny": Workload((80, 3000), transformer_networks.whisper_tiny_encoder, peer="module"),
    "detr": Workload((3, 800, 1216), transformer_networks.detr, peer="module"),
}
