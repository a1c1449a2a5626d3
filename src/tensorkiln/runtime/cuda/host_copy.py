"""Copies within host memory, in chunks that several threads share."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.cuda_plan import aligned

_THREADS = 8
_WAKING = 384 << 10  # one core copies this much in the time that it takes to start a thread on its share
_QUEUING = 400 << 10  # and this much in the time that a chunk costs in Python, with threads in contention


def copy_workers() -> ThreadPoolExecutor:
    """Threads for large copies, which one core cannot make as fast as the bus takes them."""
    return ThreadPoolExecutor(min(_THREADS, usable_cores()), "tensorkiln-copy")


def copy(
    workers: ThreadPoolExecutor,
    target: int,
    source: int,
    nbytes: int,
    arrived: Callable[[int, int], None] = lambda offset, nbytes: None,
) -> None:
    """The calling thread is told the offset and size of each chunk once it is there, in any order.

    Each thread takes the next chunk that is left, so the caller never waits for one that is slow to start.
    """
    step = aligned(max(math.isqrt(nbytes * _QUEUING), 2 * _QUEUING))
    waiting, copied = deque(range(0, nbytes, step)), deque[int]()

    def copy_one() -> bool:
        try:
            offset = waiting.popleft()
        except IndexError:
            return False
        ctypes.memmove(target + offset, source + offset, min(step, nbytes - offset))
        copied.append(offset)
        return True

    def help_out() -> None:
        while copy_one():
            pass

    def report() -> None:
        while copied:
            offset = copied.popleft()
            arrived(offset, min(step, nbytes - offset))

    helpers = []
    try:
        for _ in range(min(math.isqrt(nbytes // _WAKING), _THREADS) - 1):
            helpers.append(workers.submit(help_out))
        while copy_one():
            report()
    finally:
        waiting.clear()
        for helper in helpers:  # none may outlive the memory that it copies
            if not helper.cancel():
                helper.result()
    report()
