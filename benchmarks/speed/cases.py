"""The names of the workloads, and the files of one case. Importing this is quick: it needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path

UNTUNED = "-untuned"  # after a precision, in the name of an engine
BATCHES = {
    "resnet50": (1, 8, 128),
    "resnet50-uint8": (1, 128),
    "yolov4-csp": (8,),
    "retinanet": (8,),
    "retinanet-nms": (8,),
    "fcn8s-20": (1,),
    "fcn8s-6": (1,),
    "mask-rcnn": (6,),
    "espcn-x2": (1,),
    "mobilenet-v2": (128,),
    "vit-b-16": (1, 64),
    "crnn": (32,),
    "image-decoder": (1,),
    "unet-3d": (1,),
    "convnext-t": (64,),
    "efficientnet-b0": (64,),
    "resnext50": (64,),
    "mobilenet-v3": (64,),
    "densenet121": (64,),
    "regnety-016": (64,),
    "xception41": (64,),
    "bert-base": (1, 64),
    "dinov2-s": (8,),
    "whisper-tiny": (8,),
    "detr": (4,),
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
    def model(self):
        return self.folder / f"{self.name}-{self.batch}.onnx"

    @property
    def sample(self):
        return self.model.with_suffix(".npy")

    def engine(self, name):
        return self.folder / f"{self.name}-{self.batch}-{name}.kiln"
