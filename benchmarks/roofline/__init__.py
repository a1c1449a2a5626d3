"""The operator sweep: see docs/benchmarks.md."""
