"""The steps of `predict` before and after the network, on the GPU.

`backends/cuda/kernels/vision/` has the kernels.
"""

from tensorkiln.runtime.cuda.vision.steps import GpuSteps

__all__ = ["GpuSteps"]
