"""Greedy non-maximum suppression (NMS) of boxes that are already sorted by score, 64 boxes at a time."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"

import triton
import triton.language as tl


@triton.jit
def read_boxes(boxes, index, mask):
    at = boxes + index * 4
    return (
        tl.load(at, mask, 0.0),
        tl.load(at + 1, mask, 0.0),
        tl.load(at + 2, mask, 0.0),
        tl.load(at + 3, mask, 0.0),
    )


@triton.jit
def too_alike(top, left, bottom, right, other_top, other_left, other_bottom, other_right, limit):
    """1 where the IoU of a box of the first list (a row) and one of the second (a column) is over `limit`."""
    height = tl.minimum(bottom[:, None], other_bottom[None, :]) - tl.maximum(top[:, None], other_top[None, :])
    width = tl.minimum(right[:, None], other_right[None, :]) - tl.maximum(left[:, None], other_left[None, :])
    shared = height * width
    area, other_area = (
        (bottom - top) * (right - left),
        (other_bottom - other_top) * (other_right - other_left),
    )
    meet = (height > 0) & (width > 0)
    # A quotient of 1 where they do not meet keeps the division off its slow path.
    union = tl.where(meet, area[:, None] + other_area[None, :] - shared, 1.0)
    return (meet & (tl.div_rn(tl.where(meet, shared, 1.0), union) > limit)).to(tl.int32)


@triton.jit
def suppress(
    keys, lengths, boxes, overlap, wanted, kept, kept_boxes, totals, row, image, longest, count, room
):
    """Walks the `lengths[row]` candidates of one image, and keeps at most `wanted` of them.

    A key's low bits hold class * `count` + box, and only boxes of one class suppress each other. A box is
    (top, left, bottom, right).
    """
    tile: tl.constexpr = 64
    keys += row * longest
    boxes += image * count * 4
    kept += row * room
    kept_boxes += row * room * 4
    length, limit, most = tl.load(lengths + row), tl.load(overlap), tl.minimum(tl.load(wanted), room)
    lane = tl.arange(0, tile)
    start, found = length * 0, length * 0
    while (start < length) & (found < most):
        valid = start + lane < length
        index = 0x7FFFFFFF - tl.load(keys + start + lane, valid, 0).to(tl.int32)
        label = index // count
        top, left, bottom, right = read_boxes(boxes, index % count, valid)
        hits = tl.full((tile, tile), 0, tl.int32)
        for first in range(0, found, tile):
            a, b, c, d = read_boxes(kept_boxes, first + lane, first + lane < found)
            other = tl.load(kept + first + lane, first + lane < found, 0) // count
            alike = too_alike(a, b, c, d, top, left, bottom, right, limit)
            hits |= tl.where(other[:, None] == label[None, :], alike, 0)
        free = (valid & (tl.max(hits, 0) == 0)).to(tl.int32)

        # Within the tile a box is kept if no kept one before it overlaps it. Each round settles at least one
        # more box, and a round that changes nothing has settled them all.
        rivals = too_alike(top, left, bottom, right, top, left, bottom, right, limit)
        rivals = tl.where((lane[:, None] < lane[None, :]) & (label[:, None] == label[None, :]), rivals, 0)
        alive, changed = free, tl.max(free, 0)
        while changed > 0:
            now = free & (1 - tl.max(rivals & alive[:, None], 0))
            changed = tl.max(now ^ alive, 0)
            alive = now

        place = found + tl.cumsum(alive, 0) - 1
        keep = (alive > 0) & (place < most)
        tl.store(kept + place, index, keep)
        tl.store(kept_boxes + place * 4, top, keep)
        tl.store(kept_boxes + place * 4 + 1, left, keep)
        tl.store(kept_boxes + place * 4 + 2, bottom, keep)
        tl.store(kept_boxes + place * 4 + 3, right, keep)
        found = tl.minimum(found + tl.sum(alive, 0), most)
        start += tile
        tl.debug_barrier()  # other threads read these boxes in the next pass
    tl.store(totals + row, found)
