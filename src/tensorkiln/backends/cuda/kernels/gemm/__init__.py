"""GEMM kernels: in Triton for every GPU, and in CUDA C++ for the tensor cores' full speed."""
