"""A convolutional ONNX model as a PyTorch module, so that the peers run the very same network."""

import operator

import numpy as np
import onnx_ir as ir
import torch
from torch import fx
from torch.nn import functional

from tensorkiln import graph

PLAIN = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "MatMul": torch.matmul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Exp": torch.exp,
    "Softplus": functional.softplus,
    "Mish": functional.mish,
    "Identity": torch.ops.aten.alias,
}


def read(path, shape):
    """The model with batch norms folded and every shape known."""
    model = ir.load(path)
    model.graph.inputs[0].shape = ir.Shape(shape)
    return graph.clean(model)


def translate(model, *, fused=False):
    """With `fused`, a convolution, its bias, a residual and ReLU are one cuDNN call."""
    return _Translator(model, fused).module


class _Translator:
    def __init__(self, model, fused):
        self.root, self.graph = torch.nn.Module(), fx.Graph()
        self.values = {model.graph.inputs[0]: self.graph.placeholder("x")}
        fusions = {node: found for node in model.graph if fused and (found := _fusion(node))}
        absorbed = {inner for found in fusions.values() for inner in found[2]}
        for node in model.graph:
            if node in fusions:
                self.values[node.outputs[0]] = self._fused(*fusions[node][:2])
            elif node not in absorbed:
                self._add(node)
        self.graph.output(tuple(map(self._tensor, model.graph.outputs)))
        self.module = fx.GraphModule(self.root, self.graph).eval()

    def _tensor(self, value):
        if value is not None and value not in self.values:
            name = f"constant{len(self.values)}"
            array = value.const_value.numpy()
            self.root.register_parameter(name, torch.nn.Parameter(torch.tensor(array), requires_grad=False))
            self.values[value] = self.graph.get_attr(name)
        return self.values.get(value)

    def _call(self, function, *args, **keywords):
        return self.graph.call_function(function, args, keywords)

    def _fused(self, conv, residual):
        x, weight, bias = map(self._tensor, conv.inputs)
        if residual is None:
            return self._call(torch.cudnn_convolution_relu, x, weight, bias, *_geometry(conv))
        operands = (x, weight, self._tensor(residual), 1.0, bias)
        return self._call(torch.cudnn_convolution_add_relu, *operands, *_geometry(conv))

    def _add(self, node):
        if node.op_type in PLAIN:
            result = self._call(PLAIN[node.op_type], *map(self._tensor, node.inputs))
        else:
            result = self._special(node, self._tensor(node.inputs[0]))
        for index, value in enumerate(node.outputs):
            self.values[value] = (
                self._call(operator.getitem, result, index) if node.op_type == "Split" else result
            )

    def _special(self, node, x):
        call, get = self._call, lambda name, default=None: _attribute(node, name, default)
        shape = tuple(node.outputs[0].shape)
        match node.op_type:
            case "Conv":
                return call(functional.conv2d, x, *self._weights(node), *_geometry(node))
            case "ConvTranspose":
                strides, pads, dilations, groups = _geometry(node)
                sizes = (strides, pads, get("output_padding", [0, 0]), groups, dilations)
                return call(functional.conv_transpose2d, x, *self._weights(node), *sizes)
            case "Gemm" if (get("transA", 0), get("transB", 0), get("alpha", 1), get("beta", 1)) == (
                0,
                1,
                1,
                1,
            ):
                return call(functional.linear, x, *self._weights(node))
            case "MaxPool":
                return self._max_pool(node, x)
            case "GlobalAveragePool":
                return call(torch.mean, x, (2, 3), True)
            case "ReduceMean":
                return call(torch.mean, x, _numbers(node, 1), bool(get("keepdims", 1)))
            case "LeakyRelu":
                return call(functional.leaky_relu, x, get("alpha", 0.01))
            case "Clip":
                return call(torch.clamp, x, _numbers(node, 1), _numbers(node, 2))
            case "Softmax":
                return call(torch.softmax, x, get("axis", -1))
            case "Concat":
                return call(torch.cat, list(map(self._tensor, node.inputs)), get("axis"))
            case "Split":
                axis = get("axis", 0)
                return call(torch.split, x, [value.shape[axis] for value in node.outputs], axis)
            case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze":
                return call(torch.reshape, x, shape)
            case "Transpose":
                return call(torch.permute, x, get("perm"))
            case "DepthToSpace" if get("mode") == "CRD" or shape[1] == 1:
                return call(functional.pixel_shuffle, x, get("blocksize"))
            case "Resize" if get("mode", "nearest") == "nearest":
                return call(functional.interpolate, x, shape[2:])
            case "Slice":
                return call(operator.getitem, x, _slices(node))
        raise ValueError(f"The peer has no translation of this {node.op_type}: {node}")

    def _weights(self, node):
        return self._tensor(node.inputs[1]), self._tensor(node.inputs[2]) if len(node.inputs) > 2 else None

    def _max_pool(self, node, x):
        """Extra padding at the far end is how Caffe's rounding arrives."""
        pads = _attribute(node, "pads", [0] * 4)
        window, strides = _attribute(node, "kernel_shape"), _attribute(node, "strides", [1, 1])
        ceil = bool(_attribute(node, "ceil_mode", 0)) or pads[2:] != pads[:2]
        return self._call(functional.max_pool2d, x, window, strides, pads[:2], ceil_mode=ceil)


def _attribute(node, name, default=None):
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple | list) else value


def _numbers(node, index):
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None else np.asarray(value.const_value.numpy()).tolist()


def _slices(node):
    starts, ends, axes, steps = (_numbers(node, index) for index in range(1, 5))
    shape = node.inputs[0].shape
    index = [slice(None)] * len(shape)
    for position, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[position], min(ends[position], shape[axis]), steps and steps[position])
    return tuple(index)


def _geometry(conv):
    pads = _attribute(conv, "pads", [0] * 4)
    if pads[:2] != pads[2:]:
        raise ValueError(f"The peer has no translation of uneven padding: {conv}")
    strides, dilations = (_attribute(conv, name, [1, 1]) for name in ("strides", "dilations"))
    return strides, pads[:2], dilations, _attribute(conv, "group", 1)


def _private(value, op):
    """The node of this type that makes `value`, if nothing else reads it."""
    node = value.producer()
    alone = len(value.uses()) == 1 and not value.is_graph_output()
    return node if node is not None and node.op_type == op and alone else None


def _fusion(relu):
    """The convolution, the residual or None, and the nodes that a fused call stands for."""
    if relu.op_type != "Relu":
        return None
    if (conv := _private(relu.inputs[0], "Conv")) and len(conv.inputs) == 3:
        return conv, None, [conv]
    if add := _private(relu.inputs[0], "Add"):
        for main, other in (add.inputs, add.inputs[::-1]):
            if (conv := _private(main, "Conv")) and len(conv.inputs) == 3 and other.shape == main.shape:
                return conv, other, [conv, add]
    return None
