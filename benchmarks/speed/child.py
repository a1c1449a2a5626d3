"""A child process that takes orders, so that a crash or a hang costs one result and not the run."""

import importlib
import multiprocessing
import os
import signal
import time
import traceback

_context = multiprocessing.get_context("spawn")


class ChildError(Exception):
    pass


class Child:
    def __init__(self):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, deadline, function, *args):
        """(module, class) makes an object that the child keeps, and a string calls a method of that."""
        try:
            if time.monotonic() > deadline:
                raise ChildError("out of time")
            self._pipe.send((function, args))
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                self.close()
                raise ChildError("out of time")
            error, result = self._pipe.recv()
        except (EOFError, OSError) as lost:
            self._process.join(5)
            raise ChildError(f"the process ended with status {self._process.exitcode}") from lost
        if error:
            raise ChildError(error)
        return result

    def close(self):
        """Ends the child, and the compilers that it started."""
        if self._process.is_alive():
            try:
                os.killpg(self._process.pid, signal.SIGKILL)
            except ProcessLookupError:  # it has not yet made its group
                self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve(pipe):
    os.setpgrp()
    kept = None
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            if isinstance(function, str):
                pipe.send((None, getattr(kept, function)(*args)))
            else:
                module, name = function
                kept = getattr(importlib.import_module(module), name)(*args)
                pipe.send((None, None))
        except Exception as error:
            traceback.print_exc(limit=-8)
            pipe.send((f"{type(error).__name__}: {str(error)[:500]}", None))
