"""Jobs for a supervised child process, which finds them by name."""

import os
import signal
import time
import warnings

from tensorkiln import KilnWarning


def signalled(number, progress):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    progress("Tuning: conv3", 2, 5)
    signal.raise_signal(number)


def exiting(progress):
    os._exit(7)


def hanging(progress):
    progress("Waiting", os.getpid(), None)
    time.sleep(600)


def chatty(progress):
    for done in range(2):
        os.write(1, b"a library prints\n")
        progress("Counting", done, 2)
    warnings.warn("few samples", KilnWarning, stacklevel=1)
    return {"answer": 42}


def raising(error, progress):
    raise error


def cleaning_up(path, progress):
    try:
        hanging(progress)
    finally:
        path.touch()
