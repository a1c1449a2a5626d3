"""Running an engine on the script's pointers and stream."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.compat.memory import GpuMemory, address_of, few_from_host
from tensorkiln.compat.tensorrt import formats
from tensorkiln.compat.tensorrt.bindings import Bindings
from tensorkiln.compat.tensorrt.enums import ProfilingVerbosity, TensorLocation
from tensorkiln.compat.tensorrt.logger import Logged, fails_with, refused
from tensorkiln.compat.tensorrt.shapes import Shapes
from tensorkiln.compat.tensorrt.values import Dims, as_dims, data_type
from tensorkiln.engine.errors import InputError, OptionError, did_you_mean
from tensorkiln.engine.weights import Array
from tensorkiln.runtime import range_check
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.streams import stream_handle as handle_of

_ALIGNMENT = 256


class IExecutionContext(Logged):
    """Holds shapes and addresses. Every pointer is checked against its allocation before each run."""

    set_communicator = refused("An engine runs on one GPU.", False)

    def __init__(self, engine: Bindings, runtime_config: object = None) -> None:
        super().__init__(engine.logger)
        self.engine = engine
        self.name = ""
        self.profiler: Any = None
        self.enqueue_emits_profile = True
        self.debug_sync = False
        self.device_memory: Any = None
        self.temporary_allocator: Any = None
        self.persistent_cache_limit = 0
        self.nvtx_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.unfused_tensors_debug_state = False
        self._runtime_config = runtime_config
        self._listener: Any = None
        self._debugging = dict.fromkeys(engine._notes.debug, True)
        self._profile = 0
        self._shapes = {name: tuple(as_dims(spec.shape)) for name, spec in engine._inputs.items()}
        self._seen: dict[str, tuple[int, ...]] = {}  # the last run's shapes of outputs sized by their data
        self._addresses: dict[str, Any] = {}
        self._allocators: dict[str, Any] = {}
        self._consumed: Any = None
        self._last_feeds: dict[str, Any] = {}
        self._runner = engine._runner_for(self)  # now, so that the first run loads nothing

    def get_runtime_config(self) -> object:
        return self._runtime_config

    def set_aux_streams(self, aux_streams: Sequence[int]) -> None:
        """The engine uses none."""

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, index: int) -> None:
        self.set_optimization_profile_async(index, 0)

    @fails_with(False)
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        if not 0 <= profile_index < (count := self.engine.num_optimization_profiles):
            raise OptionError(f"There is no profile {profile_index}.", f"The engine has {count}.")
        self._profile = profile_index
        return True

    def update_device_memory_size_for_shapes(self) -> int:
        return 0

    def set_device_memory(self, memory: int, size: int) -> None:
        """The engine needs none."""

    # Shapes.

    @fails_with(False)
    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        if name not in self._shapes:
            raise InputError(f"{name!r} is not an input.", did_you_mean(str(name), self._shapes))
        batch = self._shapes[name][: self.engine._batch_axes]
        self._check_range(name, tuple(Dims(shape)))
        self._shapes[name] = (*batch, *formats.stored(Dims(shape), self.engine._notes.formats.get(name)))
        self._seen.clear()
        return True

    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self.set_input_shape(self.engine._bound(binding), shape)

    def get_tensor_shape(self, name: str) -> Dims:
        """An output's shape for the inputs' shapes. A size that depends on the data is -1 until a run."""
        known = self._shapes.get(name)
        if known is None and name in self.engine._specs and not self._unset_shapes():
            known = self._output_shape(name, self._with_batch(self.engine.max_batch_size))
        if known is None or -1 in known:
            known = self._seen.get(name, known)
        return self.engine.get_tensor_shape(name) if known is None else self.engine._shown(name, known)

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self.engine._bound(binding))

    def get_tensor_strides(self, name: str) -> Dims:
        format = self.engine._notes.formats.get(name)
        shape = formats.stored(self.get_tensor_shape(name), format)
        if format and -1 in shape:  # tools read the order of the axes from the strides
            shape = tuple(2 if size < 0 else size for size in shape)
        return Dims(formats.shown([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], format))

    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(self.engine._bound(binding))

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes are still to be set, and the shape inputs that have no values yet."""
        return list(dict.fromkeys([*self._unset_shapes(), *self._unset_values()]))

    def _unset_values(self) -> list[str]:
        return [name for name in self.engine._notes.shape_inputs if self._addresses.get(name) is None]

    def _unset_shapes(self) -> list[str]:
        return [name for name, shape in self._shapes.items() if -1 in shape[self.engine._batch_axes :]]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._unset_shapes()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return not self._unset_values()

    @fails_with(False)
    def set_shape_input(self, binding: int, shape: Sequence[int]) -> bool:
        name = self._shape_input(binding)
        self._values(name, values := np.array(Dims(shape), self.engine._specs[name].dtype))
        return self.set_tensor_address(name, values)

    @fails_with(None)
    def get_shape(self, binding: int) -> list[int]:
        name = self._shape_input(binding)
        return list(map(int, self._values(name, self._addresses.get(name)).flat))

    def _shape_input(self, binding: int) -> str:
        name, known = self.engine._bound(binding), self.engine._notes.shape_inputs
        if name not in known:
            raise InputError(f"{name!r} is not a shape input.", f"The shape inputs are {known}.")
        return name

    def _values(self, name: str, given: Any) -> Array:
        """Those of a shape input. They belong in host memory, and are taken from device memory too."""
        shape = self._shapes[name]
        try:
            values = np.array(self._tensor(name, given, shape))
        except InputError:
            if given is None or isinstance(given, np.ndarray) or hasattr(given, "data_ptr"):
                raise
            values = few_from_host(address_of(given), shape, np.dtype(self.engine._specs[name].dtype))
        if bounds := self.engine._value_bounds(name, self._profile):
            low, _, high = bounds
            if not all(a <= b <= c for a, b, c in zip(low, values.flat, high, strict=True)):
                raise InputError(
                    f"Shape input {name!r} cannot be {values.tolist()}: profile {self._profile} takes {low} "
                    f"to {high}.",
                    hint="Give values in that range, or build the engine with a wider one.",
                )
        return values

    def get_max_output_size(self, name: str) -> int:
        """In bytes; -1 for an output whose size depends on the data, which needs an output allocator."""
        shape = self.get_tensor_shape(name)
        return -1 if -1 in shape else int(math.prod(shape) * self.engine.get_tensor_dtype(name).itemsize)

    @fails_with(None)
    def _output_shape(self, name: str, inputs: Shapes) -> tuple[int, ...]:
        values = tuple(
            (each, tuple(self._values(each, self._addresses[each]).reshape(-1).tolist()))
            for each in self.engine._notes.shape_inputs
            if self._addresses.get(each) is not None
        )
        return self.engine._shapes_for(tuple(inputs.values()), values)[name]

    def _with_batch(self, batch: int) -> Shapes:
        if not self.engine._batch_axes:
            return self._shapes
        return {name: (batch, *shape[1:]) for name, shape in self._shapes.items()}

    def _check_range(self, name: str, shape: tuple[int, ...]) -> None:
        low, _, high = self.engine.get_tensor_profile_shape(name, self._profile)
        sizes = zip(low, shape, high, strict=False)
        if len(shape) != len(low) or not all(max(a, 0) <= b and (b <= c or c < 0) for a, b, c in sizes):
            allowed = low if low == high else f"{low} to {high}"
            raise InputError(
                f"Input {name!r} cannot have the shape {shape}: profile {self._profile} takes {allowed}.",
                hint="Set a shape in that range, or build the engine with a wider one.",
            )

    # Addresses.

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        if self.engine._spec(name) is None:
            return False
        self._addresses[name] = memory
        return True

    def get_tensor_address(self, name: str) -> int:
        given = self._addresses.get(name, 0)
        if isinstance(given, np.ndarray):
            return int(given.ctypes.data)
        return int(given.data_ptr()) if hasattr(given, "data_ptr") else address_of(given)

    def set_output_allocator(self, name: str, output_allocator: Any) -> bool:
        if self.engine._spec(name) is None:
            return False
        self._allocators[name] = output_allocator
        return True

    def get_output_allocator(self, name: str) -> Any:
        return self._allocators.get(name)

    def set_input_consumed_event(self, event: Any) -> bool:
        self._consumed = event
        return True

    def get_input_consumed_event(self) -> Any:
        return self._consumed or 0

    # Debug tensors.

    def set_debug_listener(self, listener: Any) -> bool:
        self._listener = listener
        return True

    def get_debug_listener(self) -> Any:
        return self._listener

    @fails_with(False)
    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        if name not in self._debugging:
            raise OptionError(f"{name!r} is not a debug tensor.", "Call network.mark_debug before the build.")
        self._debugging[name] = flag
        return True

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        self._debugging = dict.fromkeys(self._debugging, flag)
        return True

    def get_debug_state(self, name: str) -> bool:
        return self._debugging.get(name, False)

    def _report_debug_tensors(self, results: Mapping[str, Any], stream: int) -> None:
        for name in filter(self.get_debug_state, self._debugging):
            array = np.array(results[name], order="C")
            described = data_type(array.dtype.name), self.engine._shown(name, array.shape)
            self._listener.process_debug_tensor(
                array.ctypes.data, TensorLocation.HOST, *described, name, stream
            )

    # Running.

    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        return self._execute(batch_size, bindings, None, None)

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return self._execute(1, bindings, None, None)

    def execute_async(
        self,
        batch_size: int = 1,
        bindings: Sequence[Any] = (),
        stream_handle: Any = 0,
        input_consumed: Any = None,
    ) -> bool:
        return self._execute(batch_size, bindings, stream_handle or 0, input_consumed)

    def execute_async_v2(
        self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None
    ) -> bool:
        return self._execute(1, bindings, stream_handle or 0, input_consumed)

    def execute_async_v3(self, stream_handle: Any) -> bool:
        return self._execute(1, None, stream_handle or 0, self._consumed)

    @fails_with(False)
    def report_to_profiler(self) -> bool:
        """Times the last run's kernels, by running them again one at a time."""
        if self.profiler is None or not self._last_feeds:
            raise OptionError("There is no profile to report.", "Set context.profiler, and run the engine.")
        for row in self.engine.kiln.profile(self._last_feeds):
            self.profiler.report_layer_time(" + ".join(row.layers) or row.kernel, row.microseconds / 1000)
        return True

    @fails_with(False)
    def _execute(self, batch: int, bindings: Sequence[Any] | None, stream: Any, consumed: Any) -> bool:
        """Waits for the result when `stream` is None."""
        engine, memory = self.engine, self.engine._memory
        handle = handle_of(stream or 0) if memory.on_gpu else None
        addresses = self._addresses if bindings is None else self._by_name(bindings)
        inputs = self._input_shapes(batch)
        feeds = self._feeds(inputs, addresses)
        shapes = {
            name: shape
            for name, shape in engine._shapes_for(tuple(inputs.values()), ()).items()
            if name not in feeds and name in engine._specs
        }
        out = {
            name: self._output_buffer(name, shape, addresses, handle)
            for name, shape in shapes.items()
            if -1 not in shape
        }
        enqueues = memory.on_gpu and stream is not None  # and so must not wait to look at the inputs
        with range_check.paused() if enqueues else contextlib.nullcontext():
            results = self._runner.run(feeds, stream=handle, out=out)
        for name, message in engine._notes.assertions.items():
            if not np.asarray(results[name]).all():
                raise InputError(message, hint="Check the inputs and their shapes.")
        if self._listener is not None:
            self._report_debug_tensors(results, handle or 0)
        for name in shapes.keys() - out.keys():
            self._seen[name] = results[name].shape
            self._copy(
                self._output_buffer(name, results[name].shape, addresses, handle), results[name], handle
            )
        if isinstance(memory, GpuMemory) and (stream is None or consumed):
            with memory.gpu:
                if consumed:
                    check(cu.cuEventRecord, address_of(getattr(consumed, "handle", consumed)), handle)
                if stream is None:
                    check(cu.cuStreamSynchronize, handle)
        self._last_feeds = feeds if self.profiler is not None else {}
        return self.profiler is None or not self.enqueue_emits_profile or self.report_to_profiler()

    def _feeds(self, inputs: Shapes, addresses: Mapping[str, Any]) -> dict[str, Any]:
        if self.temporary_allocator is not None:
            raise OptionError("tensorkiln cannot honour a temporary_allocator.", "Run without it.")
        feeds = {}
        for name, shape in inputs.items():
            if name in self.engine._notes.shape_inputs:
                held = self._addresses.get(name)  # an array from `set_shape_input` beats the binding
                feeds[name] = self._values(
                    name, held if isinstance(held, np.ndarray) else addresses.get(name)
                )
            else:
                feeds[name] = self._tensor(name, addresses.get(name), shape)
        return feeds

    def _by_name(self, bindings: Sequence[Any]) -> Mapping[str, Any]:
        names = self.engine._names
        if len(bindings) > len(names):  # a set for each profile
            bindings = bindings[self._profile * len(names) :]
        return dict(zip(names, bindings, strict=False))

    def _input_shapes(self, batch: int) -> Shapes:
        if missing := self._unset_shapes():
            raise InputError(f"The shape of input {missing[0]!r} is not set.", "Call set_input_shape first.")
        if self.engine._batch_axes and not 1 <= batch <= self.engine.max_batch_size:
            raise InputError(
                f"The batch size is {batch}, but the engine takes 1 to {self.engine.max_batch_size}.",
                hint="Run smaller batches, or build with a larger max_batch_size.",
            )
        if self.engine.num_optimization_profiles > 1:
            for name, shape in self._shapes.items():
                self._check_range(name, tuple(self.engine._shown(name, shape)))
        return self._with_batch(batch)

    def _tensor(self, name: str, address: Any, shape: tuple[int, ...]) -> Any:
        if address is None and 0 not in shape:
            raise InputError(f"{name!r} has no address.", "Call set_tensor_address, or pass every binding.")
        dtype = np.dtype(self.engine._specs[name].dtype)
        return self.engine._memory.tensor(0 if address is None else address, shape, dtype, f"Tensor {name!r}")

    def _output_buffer(
        self, name: str, shape: tuple[int, ...], addresses: Mapping[str, Any], stream: int | None
    ) -> Any:
        address, allocator = addresses.get(name), self._allocators.get(name)
        if allocator is not None:
            nbytes = int(math.prod(shape) * self.engine._types[name].itemsize)
            request = (name, self.get_tensor_address(name), max(nbytes, 1), _ALIGNMENT)
            if hasattr(allocator, "reallocate_output_async"):
                address = allocator.reallocate_output_async(*request, stream or 0)
            else:
                address = allocator.reallocate_output(*request)
            allocator.notify_shape(name, self.engine._shown(name, shape))
        return self._tensor(name, address, shape)

    def _copy(self, target: Any, source: Any, stream: int | None) -> None:
        memory = self.engine._memory
        if isinstance(target, np.ndarray):
            target[...] = np.asarray(source)
        elif isinstance(source, np.ndarray):
            memory.write(target.address, source)
        elif isinstance(memory, GpuMemory) and source.nbytes:
            with memory.gpu:
                check(cu.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, stream)
