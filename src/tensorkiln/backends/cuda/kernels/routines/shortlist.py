"""Gathers the sort keys of the scores that reach a bar, and reads only the boxes that have one."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"

import triton
import triton.language as tl


@triton.jit
def collect(
    scores, maxima, floor, bars, keys, found,
    block, tiles, classes, count, room, image_stride, class_stride, box_stride,
    tile: tl.constexpr, rows: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """Appends to an image's `keys` those of one tile of boxes. `found` counts them, with room or without.

    The boxes that have any are read `rows` at a time, in `width` classes at a time.
    """
    image, box = block // tiles, block % tiles * tile + tl.arange(0, tile)
    bar, least = tl.load(bars + image), tl.load(floor)
    best = tl.load(maxima + image * count + box, box < count, float("-inf"))
    worth = (best >= bar) & (best > least)
    numbers = tl.where(worth, tl.cumsum(worth.to(tl.int32), 0), 0)
    for done in range(0, tl.max(numbers, 0), rows):
        number = done + 1 + tl.arange(0, rows)
        taken = tl.max(tl.where(numbers[None, :] == number[:, None], box[None, :], -1), 1)
        starts = scores + image * image_stride + taken * box_stride
        for first in range(0, classes, width):
            label = first + tl.arange(0, width)
            there = (taken >= 0)[:, None] & (label < classes)[None, :]
            score = tl.load(starts[:, None] + label[None, :] * class_stride, there, float("-inf"))
            chosen = (score >= bar) & (score > least)
            each = tl.sum(chosen.to(tl.int32), 1)
            start = tl.atomic_add(found + image, tl.sum(each, 0), sem="relaxed")
            slot = (start + tl.cumsum(each, 0) - each)[:, None] + tl.cumsum(chosen.to(tl.int32), 1) - 1
            bits = score.to(tl.int32, bitcast=True)
            rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
            key = (rank << 32) + (0x7FFFFFFF - (label[None, :] * count + taken[:, None]))
            tl.store(keys + image * room + slot, key, chosen & (slot < room))
