"""Flash attention: in Triton for every GPU from sm_80 on, and in CUDA C++ for Hopper."""
