"""Caffe's prototxt, caffemodel and mean files."""

from tensorkiln.frontends.caffe.blobs import read_mean
from tensorkiln.frontends.caffe.reader import read

__all__ = ["read", "read_mean"]
