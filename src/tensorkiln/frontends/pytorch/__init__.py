"""PyTorch modules and .pt2 files, through PyTorch's own exporters. Importing this package imports torch."""

from tensorkiln.frontends.pytorch.export import read_module, read_program

__all__ = ["read_module", "read_program"]
