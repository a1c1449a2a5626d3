"""Writes Darknet's weights files, and gives a cfg seeded weights."""

import struct

import numpy as np

from tensorkiln.frontends.darknet.config import parse
from tensorkiln.frontends.darknet.reader import translate
from tensorkiln.frontends.random_weights import RandomWeights
from tensorkiln.frontends.source import Request


def weights_file(*arrays, old=False):
    header = struct.pack("<4i", 0, 1, 0, 7) if old else struct.pack("<3iq", 0, 2, 5, 7)
    return header + b"".join(np.asarray(array, np.float32).tobytes() for array in arrays)


def with_seeded_weights(cfg):
    """Writes a weights file beside the cfg, and returns its path."""
    weights = RandomWeights()
    translate(parse(cfg.read_text(), cfg.name), weights, Request())
    path = cfg.with_suffix(".weights")
    path.write_bytes(weights_file(*weights.drawn))
    return path
