import pytest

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
