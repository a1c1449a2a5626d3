"""Labels every pixel with a segmentation model, and tints the photograph by class.

python examples/segment.py enet.prototxt street.jpg --calib photos/ --scale 1 --bgr
"""

import argparse
import colorsys

import numpy as np
from PIL import Image, ImageOps

import tensorkiln as tk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a model whose first output is [1, classes, height, width]")
parser.add_argument("photo")
parser.add_argument("--calib", help="a folder of photographs; with it the engine is INT8")
for option in ("--scale", "--mean", "--std"):
    parser.add_argument(option, help="as for `tensorkiln build`")
parser.add_argument("--bgr", action="store_true", help="the model takes blue first")
parser.add_argument("-o", "--output", default="segmented.png")
given = parser.parse_args()

photo = ImageOps.exif_transpose(Image.open(given.photo)).convert("RGB")
preprocess = {"scale": given.scale, "mean": given.mean, "std": given.std, "bgr": given.bgr}
with tk.build(given.model, calibration=given.calib, preprocess=preprocess, task="segmentation") as engine:
    scores = engine.run(photo)[engine.outputs[0].name][0]

labels = scores.argmax(axis=0)
colours = np.array([colorsys.hsv_to_rgb(index * 0.618 % 1, 0.9, 255) for index in range(len(scores))])
tint = Image.fromarray(colours.astype(np.uint8)[labels]).resize(photo.size, Image.Resampling.NEAREST)
Image.blend(photo, tint, 0.5).save(given.output)

shares = np.bincount(labels.ravel()) / labels.size
for index in np.argsort(-shares)[: np.count_nonzero(shares >= 0.01)]:
    print(f"{shares[index]:.1%} class {index}")
