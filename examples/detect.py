"""Finds objects with a Darknet YOLO model, and draws their boxes.

python examples/detect.py yolo-fastest-1.1.cfg street.jpg --calib photos/ --labels coco.names
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tensorkiln as tk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a .cfg file, with its .weights beside it")
parser.add_argument("photo")
parser.add_argument("--calib", help="a folder of photographs; with it the engine is INT8")
parser.add_argument("--labels", type=Path, help="the classes' names, one a line")
parser.add_argument("--threshold", type=float, default=0.4)
parser.add_argument("-o", "--output", default="detected.png")
given = parser.parse_args()

photo = ImageOps.exif_transpose(Image.open(given.photo)).convert("RGB")
with tk.build(given.model, calibration=given.calib, task="detection") as engine:
    # A row is a box: its centre and size from 0 to 1, its objectness, and a score for each class.
    rows = np.concatenate([head[0] for head in engine.run(photo).values()])

boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]) * (photo.size * 2)
classes, scores = rows[:, 5:].argmax(axis=1), rows[:, 5:].max(axis=1)
names = given.labels.read_text("utf-8").splitlines() if given.labels else range(rows.shape[1] - 5)


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


kept = []
for row in sorted(np.flatnonzero(scores > given.threshold), key=lambda row: -scores[row]):
    if all(classes[other] != classes[row] or overlap(boxes[other], boxes[row]) < 0.45 for other in kept):
        kept.append(row)

draw = ImageDraw.Draw(photo)
for row in kept:
    line, box = f"{scores[row]:.0%} {names[classes[row]]}", boxes[row].round().astype(int).tolist()
    draw.rectangle(box, outline="lime", width=3)
    corner = max(box[0], 0) + 5, max(box[1], 0) + 4
    draw.text(corner, line, "lime", font_size=16, stroke_width=2, stroke_fill="black")
    print(line, box)
photo.save(given.output)
