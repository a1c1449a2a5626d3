"""The list of commands, and how their failures reach the user."""

from __future__ import annotations

import functools
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from tensorkiln.cli import (
    bench,
    build,
    compare,
    compat,
    console,
    demo,
    doctor,
    evaluate,
    export,
    inspect,
    predict,
    run,
    serve,
    tune,
)
from tensorkiln.cli.ray_options import RayCommand
from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.progress import showing_warnings
from tensorkiln.engine.release import RELEASE
from tensorkiln.engine.text import printable
from tensorkiln.engine.worker import ChildBugError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    build.build,
    tune.tune,
    run.run,
    predict.predict,
    serve.serve,
    bench.bench,
    inspect.inspect,
    compare.compare,
    export.export,
    doctor.doctor,
    demo.demo,
):
    app.command(cls=RayCommand)(command)
app.command("eval")(evaluate.evaluate)
for wrapper in (compat.compat, compat.trtexec, compat.tao_converter):
    app.command(context_settings=compat.PASS_THROUGH, add_help_option=wrapper is compat.compat)(wrapper)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tensorkiln {RELEASE}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Builds FP32, FP16, BF16, INT8 and FP8 engines, and runs them on NVIDIA GPUs or the CPU."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 when done, 1 when refused or failed, 2 for wrong usage, and 130 when interrupted."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    tell_once = functools.cache(lambda message: console.tell(f"warning: {message}"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = showing_warnings(tell_once)
            app(arguments, prog_name="tensorkiln")
    except KilnError as error:
        _debug(error.remote_traceback)
        console.tell(f"error: {error.message}", error.hint)
    except MemoryError:
        console.tell("error: The host ran out of memory.", "Use a smaller batch or input size.")
    except OSError as error:
        console.tell(f"error: {error}.", "Check the path, its permissions, and the free disk space.")
    except Exception as error:
        _report_bug(error)
    finally:
        signal.signal(signal.SIGTERM, previous)
    sys.exit(1)


def _debug(remote_traceback: str) -> None:
    if os.environ.get("TENSORKILN_DEBUG"):
        lines = (remote_traceback or traceback.format_exc()).split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)


def _report_bug(error: Exception) -> None:
    in_child = isinstance(error, ChildBugError)
    _debug(error.args[1] if in_child else "")
    console.tell(
        f"error: tensorkiln met a bug of its own: {'' if in_child else f'{type(error).__name__}: '}{error}",
        "Please report it, with the traceback that TENSORKILN_DEBUG=1 prints.",
    )
