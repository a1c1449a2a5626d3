"""Names what a photograph shows, with an ImageNet classifier, and draws the five best classes beside it.

tensorkiln demo -o demo
python examples/classify.py demo/resnet18.onnx cat.jpg --calib photos/ --labels classes.txt
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tensorkiln as tk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a classifier that gives logits")
parser.add_argument("photo")
parser.add_argument("--calib", help="a folder of photographs; with it the engine is INT8")
parser.add_argument("--labels", type=Path, help="the classes' names, one a line")
parser.add_argument("-o", "--output", default="classified.png")
given = parser.parse_args()

imagenet = tk.Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), resize="crop")
with tk.build(given.model, calibration=given.calib, preprocess=imagenet) as engine:
    (logits,) = engine.run(given.photo).values()

chances = np.exp(logits.ravel() - logits.max())
chances /= chances.sum()
names = given.labels.read_text("utf-8").splitlines() if given.labels else range(len(chances))

canvas = Image.new("RGB", (720, 320), "white")
canvas.paste(ImageOps.fit(ImageOps.exif_transpose(Image.open(given.photo)).convert("RGB"), (320, 320)))
draw = ImageDraw.Draw(canvas)
for rank, index in enumerate(np.argsort(-chances)[:5]):
    top, line = 20 + 60 * rank, f"{chances[index]:.1%} {names[index]}"
    draw.text((340, top), line, "black", font_size=16)
    draw.rectangle((340, top + 22, 340 + 360 * chances[index], top + 38), "steelblue")
    print(line)
canvas.save(given.output)
