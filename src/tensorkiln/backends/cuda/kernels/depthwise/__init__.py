"""Depthwise convolutions: in CUDA C++ with packed arithmetic, and else as Triton's generic kernels."""
