"""The PyTorch contenders: FP16, channels last, on an input that is already in that form."""

import contextlib
import signal
import time

import torch
from torch import nn
from torch._inductor import config

from benchmarks.speed import checks, translate
from benchmarks.speed.workloads import DISTINCT, WORKLOADS, repeated

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Peer:
    """Replayed as a CUDA graph, unless the sizes of its tensors depend on the data."""

    def __init__(self, function, x, capture):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.outputs = function(x)
        torch.cuda.synchronize()
        self._kept = (function, x)
        self._work = lambda: function(x)
        if capture:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.outputs = function(x)
            graph.replay()
            self._work = graph.replay
        self.outputs = _as_tuple(self.outputs)

    def samples(self, repeats):
        """Microseconds for each of `repeats` runs queued back to back, which is how engines are timed."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for _ in range(3):
            self._work()
        events[0].record()
        for event in events[1:]:
            self._work()
            event.record()
        events[-1].synchronize()
        return [events[index].elapsed_time(events[index + 1]) * 1000 for index in range(repeats)]


class Networks:
    """One case's network in PyTorch, in the forms that the reference and the peers need."""

    def __init__(self, case, x):
        self._workload, self._x = WORKLOADS[case.name], x
        self._model = translate.read(case.model, x.shape) if self._workload.peer == "graph" else None

    def _module(self, fused=False):
        module = translate.translate(self._model, fused=fused) if self._model else self._workload.module()
        return module.to(self._x.device)

    def reference(self):
        """The outputs in true FP32. A workload with a PyTorch source is judged by that, not by its export."""
        workload = self._workload
        module = workload.module().to(self._x.device) if workload.network else self._module()
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            outputs = _as_tuple(module(self._x[:DISTINCT] if workload.network else self._x))
        if workload.network and len(self._x) > DISTINCT:
            outputs = [repeated(each, len(self._x)) for each in outputs]
        if workload.nms:
            found = checks.suppress(*outputs, module.anchors(*workload.shape[1:]).to(self._x.device))
            return [(boxes.cpu(), classes.cpu()) for boxes, classes in found]
        return [each.cpu() for each in outputs]

    def function(self, kind):
        """The FP16 form of one peer, and its input."""
        module, x = self._module(fused=kind == "cudnn" and self._x.is_cuda), self._x
        x = x.half() if x.is_floating_point() else x
        if self._workload.peer == "module":
            fold_batch_norms(module, self._x[:1])
        if layout := _CHANNELS_LAST.get(x.dim()):
            module, x = module.to(memory_format=layout), x.contiguous(memory_format=layout)
        if self._workload.peer == "detector":
            backbone = module.detector.backbone.half()
            module.detector.backbone = _compiled(backbone) if kind == "compile" else backbone
            return torch.autocast(x.device.type, torch.float16)(module.forward), x
        return _compiled(module.half()) if kind == "compile" else module.half(), x

    def peer(self, kind, deadline):
        torch.backends.cudnn.benchmark = True
        function, x = self.function(kind)
        with _until(deadline):
            function(x)
        return Peer(function, x, capture=self._workload.peer != "detector")


def fold_batch_norms(module, x):
    """Folds each batch norm into the convolution whose output it is handed, and must alone read."""
    made, pairs = {}, []

    def note(layer, inputs, output):
        if type(layer) is nn.Conv2d:
            made[id(output)] = layer, output
        elif isinstance(layer, nn.BatchNorm2d) and id(inputs[0]) in made:
            pairs.append((made[id(inputs[0])][0], layer))

    with nn.modules.module.register_module_forward_hook(note):
        module(x)
    for conv, norm in pairs:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        norm.forward = getattr(norm, "act", nn.Identity()).forward  # timm's norms hold their activations


class OutOfTime(BaseException):
    """Not an `Exception`, which torch.compile would catch."""


@contextlib.contextmanager
def _until(deadline):
    def stop(*_):
        raise OutOfTime("the peer was still compiling")

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(
        signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001), 1
    )  # again, should it be swallowed
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _compiled(module):
    config.freezing = True
    return torch.compile(module, dynamic=False)


def _as_tuple(outputs):
    return (outputs,) if torch.is_tensor(outputs) else tuple(outputs)
