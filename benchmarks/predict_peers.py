"""The peers of `benchmarks.predict`, in PyTorch: uploads alone, and YOLOv8's whole job on the GPU."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import batched_nms

from benchmarks.speed import translate
from tensorkiln.vision.boxes import box_iou
from tensorkiln.vision.resize import LETTERBOX_GREY, Placement

SECONDS = 0.3  # of each timing


def for_a_while(work):
    """`work` gives the frames that it did. The result is their rate."""
    work()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        count += work()
    return count / seconds


def upload_rate(frames):
    """The best of several counts of threads, each of which copies through two pinned buffers in turn."""

    def lane():
        pinned = torch.empty(frames[0].shape, dtype=torch.uint8, pin_memory=True)
        return pinned, pinned.numpy(), pinned.cuda(), torch.cuda.Stream()

    def upload(own, lanes):
        def work():
            for frame, (pinned, staged, target, stream) in zip(own, itertools.cycle(lanes)):
                stream.synchronize()
                np.copyto(staged, frame)
                with torch.cuda.stream(stream):
                    target.copy_(pinned, non_blocking=True)
            return len(own)

        return for_a_while(work)

    lanes, best = [(lane(), lane()) for _ in range(16)], 0
    for threads in (4, 8, 16):
        with ThreadPoolExecutor(threads) as pool:
            best = max(best, sum(pool.map(upload, [frames[n::threads] for n in range(threads)], lanes)))
    torch.cuda.synchronize()
    return best


class Yolo:
    """FP16, channels last. With `captured`, the network is replayed as a CUDA graph."""

    def __init__(self, module, shape, head, captured, device="cuda"):
        self._network, self._head = module, head
        self._x = torch.zeros(shape, dtype=torch.half, device=device).to(memory_format=torch.channels_last)
        if captured:
            module(self._x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outputs = module(self._x)
            self._network = lambda x: graph.replay() or outputs

    def __call__(self, frames):
        x, setting = self._x, self._head.setting
        placement = Placement.letterbox(frames[0].shape[1::-1], (x.shape[3], x.shape[2]))
        left, top, right, bottom = placement.inner
        pixels = torch.stack([torch.from_numpy(frame).to(x.device, non_blocking=True) for frame in frames])
        pixels = pixels.permute(0, 3, 1, 2).half()
        x.fill_(LETTERBOX_GREY / 255)
        inner = functional.interpolate(pixels, (bottom - top, right - left), mode="bilinear")
        x[: len(frames), :, top:bottom, left:right] = inner / 255
        rows = self._network(x)[0][: len(frames)].transpose(1, 2)
        scores, labels = rows[..., 4:].max(dim=2)
        images, places = torch.nonzero(scores > setting("score"), as_tuple=True)
        centres, sizes = rows[images, places, :4].float().split(2, dim=1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
        scores, labels = scores[images, places].float(), labels[images, places]
        kept = batched_nms(boxes, scores, images * rows.shape[2] + labels, setting("iou"))
        boxes = (boxes - boxes.new_tensor([left, top] * 2)) / float(placement.gain[0])
        boxes = boxes.clamp_(min=0).minimum(boxes.new_tensor(placement.source * 2))
        found = torch.column_stack([boxes, scores, labels, images])[kept].cpu().numpy()
        return [found[found[:, 6] == image, :6] for image in range(len(frames))]


@torch.inference_mode()
def compare(engine, model, frames, batch, rates):
    """Prints the peer's rate at the engine's batch, and how many of our boxes it finds too."""
    torch.backends.cudnn.benchmark = True
    shape = (batch, *engine.preprocess.prepare(frames[0], engine.inputs[0])[0].shape[1:])
    module = translate.translate(translate.read(model, shape))
    module = module.cuda().half().to(memory_format=torch.channels_last)
    groups = [frames[start : start + batch] for start in range(0, len(frames), batch)]
    for name, captured in (("eager", False), ("with a CUDA graph", True)):
        peer = Yolo(module, shape, engine.head, captured)
        theirs = for_a_while(lambda peer=peer: sum(len(peer(group)) for group in groups))
        ratios = ", ".join(f"{ours / theirs:.2f}× on {source}" for source, ours in rates.items())
        print(f"PyTorch, {name}: {theirs:.1f} a second. predict is {ratios}")
    pairs = zip(engine.predict(frames), itertools.chain(*map(peer, groups)), strict=True)
    overlaps = np.concatenate([box_iou(ours.boxes, other[:, :4]).max(1, initial=0) for ours, other in pairs])
    print(f"PyTorch finds {np.sum(overlaps > 0.9)} of predict's {len(overlaps)} boxes, at an overlap of 0.9")
