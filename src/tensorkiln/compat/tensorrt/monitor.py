"""Passes a build's progress to the script's logger and progress monitor."""

from __future__ import annotations

from typing import Any, Self

from tensorkiln.compat.tensorrt.logger import Logged
from tensorkiln.engine.errors import BuildError


class Monitor:
    """A `Progress`. Each stage of the build is one phase."""

    def __init__(self, log: Logged, listener: Any) -> None:
        self._log, self._listener = log, listener
        self._phase = ""

    def __call__(self, stage: str, done: int, total: int | None, /) -> None:
        if (phase := stage.partition(":")[0]) != self._phase:
            self.__exit__()
            self._phase = phase
            self._log._inform(phase)
            if self._listener is not None:
                self._listener.phase_start(phase, None, total or 1)
        step = min(done, (total or 1) - 1)
        if self._listener is not None and self._listener.step_complete(phase, step) is False:
            raise BuildError(
                f'The progress monitor cancelled the build at "{stage}".', "Nothing was written."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        phase, self._phase = self._phase, ""
        if phase and self._listener is not None:
            self._listener.phase_finish(phase)
