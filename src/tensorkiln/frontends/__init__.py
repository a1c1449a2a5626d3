"""Reads a model in any supported format into one graph."""

from tensorkiln.frontends.caffe import read_mean
from tensorkiln.frontends.read import read_model
from tensorkiln.frontends.source import SourceModel

__all__ = ["SourceModel", "read_mean", "read_model"]
