import pytest

from tensorkiln.runtime.cuda import find_device
from tests.support.gpu import PLACES, place


@pytest.fixture(params=PLACES)
def gpu(request):
    """Runs the test through Triton's interpreter, and again on a GPU where there is one."""
    with place(request.param):
        yield request.param


@pytest.fixture
def interpreter():
    with place("interpreter"):
        yield


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    """Runs the C++ kernels on the host, and again on a Hopper GPU, which has the instructions of them all."""
    if request.param == "gpu":
        if find_device(0).target != "sm_90":
            pytest.skip("needs a Hopper GPU")
        yield
        return
    from tests.support.native_on_host import native_on_host

    with native_on_host():
        yield
