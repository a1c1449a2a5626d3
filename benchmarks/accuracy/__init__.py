"""Accuracy, build time and memory of INT8 builds: `python -m benchmarks.accuracy`."""
