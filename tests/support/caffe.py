"""Writes Caffe's binary files, and gives a prototxt seeded weights."""

from collections import defaultdict
from unittest import mock

import numpy as np

from tensorkiln.frontends import read_model
from tensorkiln.frontends.caffe.layer import Layer


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, content):
    if isinstance(content, int):
        return varint(number << 3) + varint(content)
    return varint(number << 3 | 2) + varint(len(content)) + content


def blob(array, old=False):
    array = np.asarray(array, np.float32)
    if old:
        padded = (1,) * (4 - array.ndim) + array.shape
        return b"".join(map(field, (1, 2, 3, 4), padded)) + field(5, array.tobytes())
    return field(5, array.tobytes()) + field(7, field(1, b"".join(map(varint, array.shape))))


def caffemodel(layers, old=False):
    """`layers` gives the blobs for each name."""
    outer, name, kind, blobs = (2, 4, field(5, 4), 6) if old else (100, 1, field(2, b"Convolution"), 7)
    parts = [
        field(
            outer,
            field(name, key.encode()) + kind + b"".join(field(blobs, blob(array, old)) for array in arrays),
        )
        for key, arrays in layers.items()
    ]
    return b"".join([field(1, b"net"), *parts])


def with_seeded_weights(prototxt, **options):
    """Writes a caffemodel beside the prototxt, and returns its path."""
    layers, draw = defaultdict(list), Layer.blob

    def recording(layer, shape, role):
        layers[layer.b.scope].append(draw(layer, shape, role))
        return layers[layer.b.scope][-1]

    with mock.patch.object(Layer, "blob", recording):
        read_model(prototxt, random_weights=True, **options)
    path = prototxt.with_suffix(".caffemodel")
    path.write_bytes(caffemodel(layers or {"none": []}))
    return path
