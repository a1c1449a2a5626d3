"""Darknet's cfg and weights files."""

from tensorkiln.frontends.darknet.reader import read

__all__ = ["read"]
