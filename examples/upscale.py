"""Enlarges a photograph with a super-resolution model of luma, and draws it beside a bicubic enlargement.

python examples/upscale.py espcn_x3.onnx small.png --calib photos/
"""

import argparse
import itertools

import numpy as np
from PIL import Image, ImageOps

import tensorkiln as tk

MARGIN = 8  # pixels of context around each tile, so that no seam shows

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a model from [1, 1, height, width] to a multiple of that size")
parser.add_argument("photo")
parser.add_argument("--calib", help="a folder of photographs; with it the engine is INT8")
parser.add_argument("-o", "--output", default="upscaled.png")
given = parser.parse_args()

photo = ImageOps.exif_transpose(Image.open(given.photo)).convert("RGB")
luma = np.asarray(photo.convert("L"), np.float32) / 255

with tk.build(given.model, calibration=given.calib, task="image-to-image") as engine:
    height, width = (size if isinstance(size, int) else 256 for size in engine.inputs[0].shape[2:])
    down, across = height - 2 * MARGIN, width - 2 * MARGIN
    padded = np.pad(luma, [(MARGIN, height), (MARGIN, width)], "edge")
    tiles = {}
    for top, left in itertools.product(range(0, photo.height, down), range(0, photo.width, across)):
        (tile,) = engine.run(padded[None, None, top : top + height, left : left + width]).values()
        scale = tile.shape[2] // height
        inner = slice(MARGIN * scale, -MARGIN * scale)
        tiles[left * scale, top * scale] = (tile[0, 0, inner, inner].clip(0, 1) * 255).round()

# The eye sees detail in brightness, so colour is only interpolated.
bicubic = photo.resize((photo.width * scale, photo.height * scale), Image.Resampling.BICUBIC)
sharp, blue, red = bicubic.convert("YCbCr").split()
for corner, tile in tiles.items():
    sharp.paste(Image.fromarray(tile.astype(np.uint8)), corner)

canvas = Image.new("RGB", (2 * bicubic.width, bicubic.height))
canvas.paste(bicubic)
canvas.paste(Image.merge("YCbCr", (sharp, blue, red)).convert("RGB"), (bicubic.width, 0))
canvas.save(given.output)
print(f"Enlarged {scale} times: bicubic on the left, the model on the right.")
