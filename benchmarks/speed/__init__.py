"""Times engines against PyTorch's FP16 on one GPU: `python -m benchmarks.speed --help`."""
