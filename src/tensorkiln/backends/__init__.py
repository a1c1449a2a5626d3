"""Graph to plan: one back end for the GPU and one for the CPU."""
