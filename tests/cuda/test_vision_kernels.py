"""The kernels of `predict` compile. tests/vision/test_on_gpu.py runs them."""

import pytest

from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.compile.compiler import cuda_version_of
from tensorkiln.backends.cuda.kernels import vision
from tensorkiln.backends.cuda.targets import find_target


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["sm_60", "sm_75", "sm_87", "sm_90", "sm_120", "ptx"])
def test_the_kernels_compile_for_a_cuda_12_driver(target):
    if nvrtc.find(12) is None:
        pytest.skip("needs the extra cuda12")
    kernels = vision.compile_for(find_target(target), 12)
    assert len(kernels) == 8 and {cuda_version_of(kernel) for kernel in kernels} == {12}
    assert kernels[0].cubin.startswith(b"\x7fELF") != (target == "ptx")
    assert all(kernel.name.encode() in kernel.cubin for kernel in kernels)
