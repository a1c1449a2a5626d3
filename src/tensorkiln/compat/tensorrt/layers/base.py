"""Tensors, what all layers share, and the writer of their nodes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, dataclass_transform

import numpy as np
import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.compat.tensorrt.enums import DataType, LayerType, TensorFormat, TensorLocation, WeightsRole
from tensorkiln.compat.tensorrt.generation import generation
from tensorkiln.compat.tensorrt.values import NUMPY_NAMES, Dims, as_dims, data_type, item, weights_array
from tensorkiln.engine.errors import KilnError, ModelError
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import make_constant
from tensorkiln.graph.query import Dim, dims

Sizes: TypeAlias = Sequence[int]  # an attribute of this type is kept as `Dims`
L = TypeVar("L", bound="ILayer")
_LAYER_TYPES = {kind.name.replace("_", ""): kind for kind in LayerType}


def onnx_type(dtype: DataType) -> ir.DataType:
    if dtype in (DataType.BF16, DataType.FP8):
        return ir.DataType.BFLOAT16 if dtype is DataType.BF16 else ir.DataType.FLOAT8E4M3FN
    if dtype not in NUMPY_NAMES:
        raise ModelError(f"Tensors of {dtype} are not supported.", hint="Use FP32, FP16, BF16, INT8 or FP8.")
    return ir.DataType.from_numpy(np.dtype(NUMPY_NAMES[dtype]))


def io_type(dtype: ir.DataType | None) -> DataType:
    """The type in which a value is passed in or out. Before generation 10, integers have 32 bits."""
    name = (dtype or ir.DataType.FLOAT).numpy().name
    narrowed = {"float64": "float32", "int64": "int32" if generation() < 10 else "int64"}
    return data_type(narrowed.get(name, name))


class Owner(Protocol):
    """What tensors and layers need of their network, which infers their shapes and must hear of edits."""

    _batch_axes: int
    _quantizing: bool
    _outputs: list[ITensor]
    _layers: list[ILayer]

    def _describe(self, tensor: ITensor) -> ir.Value: ...
    def _changed(self, layer: ILayer) -> None: ...
    def _add(self, layer: L, *inputs: ITensor, outputs: int | None = None) -> L: ...
    def _shape_tensors(self) -> set[ITensor]: ...
    def _forget_shapes(self) -> None: ...
    def _require_own(self, tensor: object) -> None: ...
    def _error(self, message: object) -> None: ...


class ITensor:
    """An input of the network, or output number `_slot` of the layer `_producer`."""

    def __init__(self, network: Owner, name: str, producer: ILayer | None = None, slot: int = 0) -> None:
        self.name = name
        self.location = TensorLocation.DEVICE
        self.allowed_formats = 1 << int(TensorFormat.LINEAR)
        self.broadcast_across_batch = False
        self._network, self._producer, self._slot = network, producer, slot
        self._dims: tuple[Dim, ...] = ()  # an input's, with a name for each dynamic size
        self._dtype: DataType | None = None  # as the script set it
        self._range: tuple[float, float] | None = None

    is_execution_tensor = True

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    @property
    def is_network_input(self) -> bool:
        return self._producer is None

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        """Whether its values decide the shape of another tensor."""
        return self in self._network._shape_tensors()

    def _format(self) -> TensorFormat | None:
        """The first of the allowed formats that an engine can have."""
        for format, least_rank in ((TensorFormat.LINEAR, 0), (TensorFormat.HWC, 3), (TensorFormat.DHWC, 4)):
            if self.allowed_formats >> int(format) & 1 and (not least_rank or len(self.shape) >= least_rank):
                return format
        return None

    @property
    def shape(self) -> Dims:
        if self._producer is None:
            return as_dims(self._dims)
        return as_dims((dims(self._described()) or ())[self._network._batch_axes :])

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        if self._producer is not None:
            self._network._error(f"The shape of {self.name!r} follows from its layer, and cannot be set.")
            return
        old = dict(enumerate(self._dims)) if len(self._dims) == len(shape) else {}
        self._dims = tuple(
            size if size >= 0 else old[axis] if isinstance(old.get(axis), str) else f"{self.name}_{axis}"
            for axis, size in enumerate(Dims(shape))
        )
        self._network._forget_shapes()

    def set_dimension_name(self, index: int, name: str) -> None:
        if not isinstance(item(self._dims, index), int):
            self._dims = (*self._dims[:index], name, *self._dims[index + 1 :])
            self._network._forget_shapes()

    def get_dimension_name(self, index: int) -> str | None:
        size = item(self._dims, index)
        return size if isinstance(size, str) else None

    @property
    def dtype(self) -> DataType:
        if self._dtype is not None:
            return self._dtype
        value = self._described()
        return io_type(value.dtype if value else None)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = DataType(dtype)
        if self._producer is None:
            self._network._forget_shapes()
        else:
            self._network._changed(self._producer)

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._range

    @dynamic_range.setter
    def dynamic_range(self, bounds: Sequence[float]) -> None:
        if len(bounds) != 2 or not self.set_dynamic_range(*bounds):
            raise ValueError(f"The dynamic range of {self.name!r} needs two finite numbers, the lower first.")

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not (math.isfinite(min) and math.isfinite(max) and min <= max):
            self._network._error(f"({min}, {max}) cannot be the dynamic range of {self.name!r}.")
            return False
        self._range = float(min), float(max)
        return True

    def get_dynamic_range(self) -> float:
        return max(map(abs, self._range or (0.0,)))

    def reset_dynamic_range(self) -> None:
        self._range = None

    def _input_dims(self) -> list[Dim]:
        return [*["batch"] * self._network._batch_axes, *self._dims]

    def _described(self) -> ir.Value | None:
        try:
            return self._network._describe(self)
        except KilnError as error:
            self._network._error(error)
            return None


class Connected:
    """A layer or a network, which TensorRT asks for its tensors in the same way."""

    _inputs: Sequence[ITensor | None]
    _outputs: list[ITensor]

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index] if 0 <= index < len(self._inputs) else None

    def get_output(self, index: int) -> ITensor | None:
        return self._outputs[index] if 0 <= index < len(self._outputs) else None


@dataclass_transform(eq_default=False)
class ILayer(Connected):
    """A subclass is a dataclass of the layer's attributes. Assigning one that it lacks is an error.

    Its name, as in `IPoolingLayer`, gives its `LayerType` and its usual `_KIND`.
    """

    _TYPE: ClassVar[LayerType]
    _KIND: ClassVar[str]  # in the names that TensorRT makes up, which caches refer to
    _ALIASES: ClassVar[Mapping[str, str]] = {}
    _OUTPUTS: ClassVar[int] = 1
    _SHAPE_SLOTS: ClassVar[Sequence[int]] = ()  # the inputs whose values decide the outputs' shapes

    name = ""
    metadata = ""
    num_ranks = 1
    _network: Owner | None = None
    _precision: DataType | None = None

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False)
        kind = cls.__name__.removeprefix("I").removesuffix("Layer")
        if kind.upper() in _LAYER_TYPES:
            cls._TYPE, cls._KIND = _LAYER_TYPES[kind.upper()], vars(cls).get("_KIND", kind)

    def _attach(self, network: Owner, inputs: Sequence[ITensor | None], names: Sequence[str]) -> None:
        self._inputs: list[ITensor | None] = list(inputs)
        self._outputs = [ITensor(network, name, self, slot) for slot, name in enumerate(names)]
        self._output_types: dict[int, DataType] = {}
        self._network = network

    def __dir__(self) -> list[str]:
        """Tools list a layer's attributes by this."""
        return [name for name in super().__dir__() if name.startswith("__") or not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name not in self._ALIASES:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self, self._ALIASES[name])

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._ALIASES.get(name, name)
        if name == "__class__":  # scripts cast layers in this way, and ours have their class already
            return
        field = getattr(self, "__dataclass_fields__", {}).get(name)
        if field is None and not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        if field is not None and field.type == "Array":
            value = weights_array(value)
        elif field is not None and field.type.startswith("Sizes") and value is not None:
            value = Dims(value)
        super().__setattr__(name, value)
        if field is not None and self._network is not None:
            self._network._changed(self)

    @property
    def type(self) -> Any:
        """The kind of layer. Assigning it changes the operation of an activation or a pooling."""
        return self._layer_type()

    @type.setter
    def type(self, operation: Any) -> None:
        self._operation = operation

    def set_input(self, index: int, tensor: ITensor) -> None:
        assert self._network is not None
        self._network._require_own(tensor)
        self._inputs += [None] * (index + 1 - len(self._inputs))
        self._inputs[index] = tensor
        self._network._changed(self)

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, dtype: DataType) -> None:
        self._precision = DataType(dtype)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        assert self._network is not None
        item(self._outputs, index)
        self._output_types[index] = dtype
        self._network._changed(self)

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index) or item(self._outputs, index).dtype

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        assert self._network is not None
        self._output_types.pop(index, None)
        self._network._changed(self)

    def _layer_type(self) -> LayerType:
        return self._TYPE

    def _needed(self) -> Sequence[ITensor | None]:
        """The inputs that `_emit` takes."""
        return self._inputs

    def _shape_inputs(self) -> list[ITensor]:
        return [tensor for slot in self._SHAPE_SLOTS if (tensor := self.get_input(slot))]

    def _channel_axis(self) -> int:
        """TensorRT's default axis, as the script counts axes."""
        tensor = self.get_input(0)
        return max(len(tensor.shape if tensor else ()) - 3, 0)

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value | Sequence[ir.Value]:
        """Writes the layer's nodes, given the values of its inputs."""
        raise ModelError(
            f"The layer {self.name!r} has no definition.", hint="Add layers through the network."
        )


class Defaulted:
    """A field that reads as `usual(layer)` until it is set. `vars(layer)` has it as it was given."""

    def __init__(self, usual: Callable[[Any], Any], unset: object = None) -> None:
        self._usual, self._unset = usual, unset

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: ILayer | None, owner: type) -> Any:
        if layer is None:
            return self._unset
        value = vars(layer)[self._name]
        return self._usual(layer) if value == self._unset else value

    def __set__(self, layer: ILayer, value: object) -> None:
        vars(layer)[self._name] = value


class Writer(graph.Builder):
    """In a network with an implicit batch, every value has one more leading axis than the script sees."""

    describing = False  # whether the nodes serve only to tell types and shapes

    def __init__(
        self, batch_axes: int, strongly_typed: bool, opsets: Mapping[str, int] | None = None
    ) -> None:
        super().__init__(opsets=opsets)
        self.batch_axes = batch_axes
        self.strongly_typed = strongly_typed
        self.weights: dict[tuple[str, WeightsRole], ir.Value] = {}

    def inner(self) -> Writer:
        """A writer for the body of a loop, or for a branch."""
        writer = Writer(self.batch_axes, self.strongly_typed, self.opsets)
        writer.scope, writer.weights = self.scope, self.weights
        return writer

    def wrong(self, problem: str, hint: str = "Correct the layer's arguments.") -> ModelError:
        return ModelError(f"Layer {self.scope!r}: {problem}", hint)

    def shape(self, x: ir.Value) -> tuple[Dim, ...]:
        if (shape := dims(x)) is None:
            raise self.wrong(f"the rank of {x.name!r} is not known.")
        return tuple(shape)

    def size(self, x: ir.Value, axis: int) -> int:
        size = self.shape(x)[axis]
        if not isinstance(size, int):
            raise self.wrong(f"dimension {axis - self.batch_axes} of {x.name!r} must not be dynamic.")
        return size

    def channel_axis(self, x: ir.Value) -> int:
        """TensorRT's default axis: the third from the end."""
        return max(len(self.shape(x)) - 3, self.batch_axes)

    def axis(self, axis: int) -> int:
        return axis + self.batch_axes if axis >= 0 else axis

    def axes(self, x: ir.Value, mask: int, *, one: bool = False) -> list[int]:
        rank = len(self.shape(x)) - self.batch_axes
        if not 0 < mask < 1 << rank or (one and mask & (mask - 1)):
            count = "one" if one else "some"
            raise self.wrong(f"the mask {mask:#b} must choose {count} of the input's {rank} axes.")
        return [axis + self.batch_axes for axis in range(rank) if mask >> axis & 1]

    def weight(
        self, role: WeightsRole, array: Array, shape: Sequence[int], like: ir.Value | None
    ) -> ir.Value:
        if array.size != math.prod(shape):
            raise self.wrong(
                f"the {role.name.lower()} has {array.size} values, but the shape {tuple(shape)} "
                f"takes {math.prod(shape)}."
            )
        if like is not None and like.dtype is not None:
            array = array.astype(like.dtype.numpy(), copy=False)
        value = make_constant(array.reshape(shape), f"{self.scope}/{role.name.lower()}")
        self.weights[self.scope, role] = value
        return value

    def number(self, number: float, like: ir.Value) -> Array:
        return np.asarray(number, (like.dtype or ir.DataType.FLOAT).numpy())

    def indices(self, x: ir.Value) -> ir.Value:
        return self.cast(x, ir.DataType.INT64)

    def scalar(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if any(size != 1 for size in self.shape(x)):
            raise self.wrong(f"{x.name!r} must be one number, and has the shape {as_dims(self.shape(x))}.")
        return self.cast(self("Reshape", x, []) if self.shape(x) else x, dtype)

    def index_type(self, dtype: DataType) -> ir.DataType:
        if dtype not in (DataType.INT32, DataType.INT64):
            raise self.wrong(f"indices are INT32 or INT64, not {dtype}.")
        return onnx_type(dtype)

    def alike(self, *values: ir.Value) -> list[ir.Value]:
        """Operands of one rank, as TensorRT demands, in the widest of their types."""
        if len({len(self.shape(x)) for x in values}) > 1:
            shapes = [as_dims(self.shape(x)[self.batch_axes :]) for x in values]
            raise self.wrong(f"the inputs have the shapes {shapes}, which differ in rank.")
        types = [x.dtype or ir.DataType.FLOAT for x in values]
        widest = max(types, key=lambda dtype: (dtype.is_floating_point(), dtype.itemsize))
        return [self.cast(x, widest) for x in values]

    def explicit_only(self, what: str) -> None:
        if self.batch_axes:
            raise self.wrong(f"{what} needs an explicit batch.", "Create the network with EXPLICIT_BATCH.")
