"""Engines beyond one process: Ray Data, Ray Serve, and a model repository for Triton Inference Server."""
