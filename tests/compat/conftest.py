import pytest

import tensorkiln.compat.tensorrt as trt


@pytest.fixture(autouse=True)
def _default_version(monkeypatch):
    """Undoes a test's `use_version`."""
    monkeypatch.setattr(trt, "__version__", trt.__version__)
