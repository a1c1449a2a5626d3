"""Runs a long job in a child process, so that even a crash in native code ends as a `KilnError`."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from tensorkiln.engine.errors import BuildError, KilnError, OutOfMemoryError
from tensorkiln.engine.progress import KilnWarning, Progress

T = TypeVar("T")

STALL_SECONDS = 1800.0
_START_SECONDS = 60.0  # for the child's imports, on top of `stall_seconds`
_GRACE_SECONDS = 3.0
_CHILD = (
    f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as s; s._serve()"
)
_SAFE = "Existing files are untouched, and the next build reuses the finished calibration and timings."


class ChildBugError(Exception):
    """An exception that is not a `KilnError` ended the child. The second argument is its traceback."""

    def __str__(self) -> str:
        return str(self.args[0])


def supervised(job: Callable[..., T], progress: Progress, stall_seconds: float = STALL_SECONDS) -> T:
    """Returns `job(progress=...)`. The job and its result must pickle; its warnings are repeated here.

    A child that reports no progress for `stall_seconds` is stopped. One whose parent dies stops itself.
    """
    events: queue.Queue[tuple[Any, ...]] = queue.Queue()
    with contextlib.ExitStack() as stack:
        try:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorkiln-")), "fault")
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                close_fds=False,
            )
        except OSError as error:
            hint = "Check the free memory, the limit on processes, and the temporary folder."
            raise BuildError(f"Cannot start the build's process: {error}.", hint) from error
        stack.callback(_stop, child)
        assert child.stdin is not None and child.stdout is not None
        threading.Thread(target=_listen, args=(child.stdout, events), daemon=True).start()
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(pickle.dumps(sys.path) + pickle.dumps((str(log), pickle.dumps(job))))
            child.stdin.flush()

        stage, heard, ended = "Starting", time.monotonic() + _START_SECONDS, False
        while True:
            try:
                kind, *details = events.get(timeout=0.2)
            except queue.Empty:
                if ended:
                    raise _death(child.returncode, stage, log) from None
                ended = child.poll() is not None
                if time.monotonic() - heard > stall_seconds:
                    raise BuildError(
                        f'The build made no progress for {stall_seconds:g} s at "{stage}", and was stopped.',
                        hint=f"If that stage is only slow, raise --timeout. {_SAFE}",
                    ) from None
                continue
            heard = time.monotonic()
            if kind == "progress":
                stage = details[0] + (f" ({details[1]} of {details[2]})" if details[2] else "")
                progress(*details)
            elif kind == "warning":
                warnings.warn(details[0], KilnWarning, stacklevel=2)
            elif kind == "error":
                raise details[0]
            else:
                result: T = details[0]
                return result


def _listen(pipe: IO[bytes], events: queue.Queue[tuple[Any, ...]]) -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            events.put(pickle.load(pipe))


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Closing its input tells the child to unwind, which removes its temporary files."""
    try:
        with contextlib.suppress(OSError):
            assert child.stdin is not None
            child.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS + 1)
    finally:
        child.kill()
        child.wait()


def _death(status: int, stage: str, log: Path) -> KilnError:
    if status >= 0:
        return BuildError(f'The build\'s process exited with status {status} at "{stage}".', _SAFE)
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    if name == "SIGKILL":
        return OutOfMemoryError(
            f'The build was killed (SIGKILL) at "{stage}", most likely because the host ran out of memory.',
            hint=f"Free some memory, raise the container's limit, or use a smaller --shape. {_SAFE}",
        )
    dump = log.read_text(errors="replace") if log.exists() else ""
    frame = re.search(r'Current thread.*\n +File "(.*)", line (\d+) in (.*)', dump)
    place = f", in {frame[3]} ({'/'.join(Path(frame[1]).parts[-2:])}:{frame[2]})" if frame else ""
    return BuildError(
        f'The build\'s process died of {name} at "{stage}"{place}.',
        hint=f"Run `tensorkiln doctor` to test this machine; --no-tune or --device cpu may avoid the "
        f"fault. {_SAFE}",
    )


def _serve() -> None:
    log, job = pickle.load(sys.stdin.buffer)
    channel, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # what libraries print must not be taken for an event
    with contextlib.suppress(OSError):
        faulthandler.enable(os.open(log, os.O_WRONLY | os.O_CREAT, 0o600))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and answers it
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_follow_parent, daemon=True).start()

    def send(*event: object) -> None:
        with lock, contextlib.suppress(BrokenPipeError):
            channel.write(pickle.dumps(event))
            channel.flush()

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if issubclass(category, KilnWarning):
            send("warning", str(message))

    warnings.showwarning = show
    try:
        outcome = "result", pickle.loads(job)(progress=lambda *step: send("progress", *step))
    except KilnError as error:
        outcome = "error", error
    except KeyboardInterrupt:
        outcome = "error", BuildError("The build was told to stop (SIGTERM).", _SAFE)
    except Exception as error:
        outcome = "error", ChildBugError(f"{type(error).__name__}: {error}", traceback.format_exc())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    send(*outcome)
    with contextlib.suppress(BrokenPipeError):
        channel.close()


def _follow_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
