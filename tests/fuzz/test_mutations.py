"""A quick, seeded share of the fuzzing: the samples, with words and bytes changed."""

import re
from random import Random

import pytest

from tests.fuzz.targets import TARGETS

WORDS = [
    b"0",
    b"-1",
    b"1",
    b"2",
    b"3",
    b"7",
    b"99",
    b"1e99",
    b"nan",
    b"9" * 30,
    b"",
    b'"',
    b"{",
    b"\xff",
    b"\0",
]


def mutated(sample, random):
    if not sample:
        return random.randbytes(4 * random.randint(1, 2))
    words = [found.span() for found in re.finditer(rb"[\w.]+", sample)]
    numbers = [found.span() for found in re.finditer(rb"\b\d+\b", sample)]
    anywhere = random.randrange(len(sample))
    start, end = random.choice(random.choice([words, numbers, []]) or [(anywhere, anywhere + 1)])
    other = sample[slice(*random.choice(words or [(0, 1)]))]
    return sample[:start] + random.choice([random.choice(WORDS), random.randbytes(1), other]) + sample[end:]


@pytest.mark.parametrize("name", TARGETS)
def test_the_samples_are_valid(name, tmp_path):
    for sample in TARGETS[name].samples():
        TARGETS[name].parse(sample, tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_own_errors_come_out(name, tmp_path):
    random, samples = Random(0), TARGETS[name].samples()
    accepted = [TARGETS[name](mutated(random.choice(samples), random), tmp_path) for _ in range(150)]
    assert any(accepted) and not all(accepted)
