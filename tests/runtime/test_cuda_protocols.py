"""What DLPack, __cuda_array_interface__ and the driver ask of the GPU runtime."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from tensorkiln.engine.errors import InputError
from tensorkiln.runtime.cuda import Buffer, CudaExecutor, as_device_array, dlpack, find_device
from tensorkiln.runtime.cuda.driver import cu, failure
from tests.support.fake_driver import view
from tests.support.toy_plan import diamond_plan, expected, rows

assert_equal = np.testing.assert_array_equal


@pytest.fixture
def executor(driver):
    executor = CudaExecutor(*diamond_plan(), find_device(0))
    yield executor
    executor.close()


class Foreign:
    def __init__(self, array, stream=None):
        self.buffer = Buffer.holding(find_device(0), array)
        self.host = view(self.buffer.address, array.shape, array.dtype)
        described = {"version": 3, "shape": array.shape, "typestr": array.dtype.str, "stream": stream}
        self.__cuda_array_interface__ = described | {"data": (self.buffer.address, False)}


@pytest.mark.parametrize("convert", [as_device_array, lambda x: x], ids=["shortcut", "call"])
def test_the_stream_that_an_input_names_may_overwrite_it_after_the_call(driver, executor, streams, convert):
    x = Foreign(rows(3), streams[0])
    y = executor.run({"x": convert(x)}, stream=streams[1])["y"]
    driver.enqueue(streams[0], lambda: x.host.fill(0))
    driver.cuStreamSynchronize(streams[0])
    assert_equal(y.numpy(), expected(rows(3)))


def test_the_stream_that_an_output_names_sees_the_result(driver, executor, streams):
    y = Foreign(np.zeros_like(rows(3)), streams[0])
    executor.run({"x": Foreign(rows(3))}, out={"y": y}, stream=streams[1])
    driver.cuStreamSynchronize(streams[0])
    assert_equal(y.host, expected(rows(3)))


def test_a_result_given_as_out_waits_for_its_new_content(executor, streams):
    y = executor.run({"x": Foreign(rows(3))}, stream=streams[0])["y"]
    executor.run({"x": Foreign(rows(3, 1))}, out={"y": y}, stream=streams[1])
    assert_equal(y.numpy(), expected(rows(3, 1)))


def test_device_arrays_given_as_out_are_ordered_and_checked_as_other_tensors_are(driver, executor, streams):
    """They take the executor's fast path where they fit."""
    x, y = Foreign(rows(3)), Foreign(rows(3, 1), streams[0])
    feeds = {"x": as_device_array(x)}
    result = executor.run(feeds, out={"y": as_device_array(y)}, stream=streams[1])["y"]
    driver.cuStreamSynchronize(streams[0])
    assert result.address == y.buffer.address
    assert_equal(y.host, expected(rows(3)))

    earlier = executor.run(feeds, stream=streams[0])["y"]
    executor.run({"x": as_device_array(Foreign(rows(3, 2)))}, out={"y": earlier}, stream=streams[1])
    assert_equal(earlier.numpy(), expected(rows(3, 2)))

    for out, words in (({"y": Foreign(rows(4))}, r"\(4, 4\)"), ({"y": y, "z": y}, "no output 'z'")):
        with pytest.raises(InputError, match=words):
            executor.run(feeds, out={name: as_device_array(array) for name, array in out.items()})
    assert_equal(executor.run(feeds, out={"y": feeds["x"]})["y"].numpy(), expected(rows(3)))


def test_a_result_that_went_through_out_is_not_reused_while_another_stream_may_read_it(executor, streams):
    x = Foreign(rows(3))
    y = executor.run({"x": x}, stream=streams[0])["y"]
    for _ in range(1100):
        y = executor.run({"x": x}, out={"y": y}, stream=streams[0])["y"]
    address = y.address
    y.__dlpack__(stream=streams[1])
    block = y._owner._owner
    assert block.address == address and streams[1] in block.streams


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy makes no capsule with flags")
@pytest.mark.parametrize(
    ("options", "device", "flags"),
    [
        ({}, dlpack.CUDA, 0),
        ({"copy": True}, dlpack.CUDA, 2),
        ({"copy": True, "stream": -1}, dlpack.CUDA, 2),
        ({"dl_device": (dlpack.CPU, 0)}, dlpack.CPU, 2),
    ],
)
def test_a_capsule_is_a_copy_when_asked_and_says_so(driver, executor, streams, options, device, flags):
    y = executor.run({"x": Foreign(rows(3))}, stream=streams[0])["y"]
    capsule = y.__dlpack__(max_version=(1, 0), **options)
    driver.cuStreamSynchronize(0)
    tensor, found = dlpack._open(capsule)
    assert (tensor.device_type, found, tensor.data != y.address) == (device, flags, bool(flags))
    assert_equal(view(tensor.data, y.shape, y.dtype), expected(rows(3)))


def test_a_numpy_without_versioned_capsules_still_exports_to_the_host(executor, monkeypatch):
    y = executor.run({"x": Foreign(rows(3))})["y"]
    monkeypatch.setattr(np, "__version__", "2.0.2")
    assert dlpack._capsule_name(y.__dlpack__(max_version=(1, 0), dl_device=(dlpack.CPU, 0))) == b"dltensor"


@pytest.mark.parametrize("code", [226, 700, 702, 714, 715, 716, 717, 718, 719, 721])
def test_a_fault_that_ends_cuda_for_the_process_says_so(code):
    assert "cannot be used again" in failure("cuStreamSynchronize", cu.CUresult(code)).hint


class Managed(Foreign):
    """DLPack gives managed memory the device number 0, wherever it was allocated."""

    def __init__(self, array):
        super().__init__(array)
        self._interface = vars(self).pop("__cuda_array_interface__")

    def __dlpack_device__(self):
        return dlpack.CUDA_MANAGED, 0

    def __dlpack__(self, **_):
        return dlpack.export(self, self._interface, 0, versioned=True, copied=False)


def test_a_managed_tensor_is_on_the_gpu_that_allocated_it(driver, executor):
    x = Managed(rows(3))
    assert_equal(executor.run({"x": x})["y"].numpy(), expected(rows(3)))
    driver.devices, driver.allocating_device = 2, 1
    assert as_device_array(x).device == "cuda:1"
