"""Options of the commands that use Ray or write for a server."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

Address = Annotated[
    str | None,
    typer.Option(
        "--ray",
        metavar="[ADDRESS]",
        help="Use the Ray cluster at HOST:PORT, or auto. With no address, a private one on loopback.",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="How many Ray workers. Default: enough to fill the cluster."),
]
ModelName = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The name that clients use. Default: the file's.")
]
MaxBatch = Annotated[
    int, typer.Option(min=1, max=65536, metavar="N", help="The most samples that requests pool in one run.")
]


class RayCommand(TyperCommand):
    """Lets `--ray` stand without a value, which Typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        filled = [
            "--ray=local" if argument == "--ray" and not _is_address(following) else argument
            for argument, following in zip(args[:end], [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled + args[end:])


def _is_address(text: str) -> bool:
    """A file that follows the option is an argument of the command."""
    looks_like_one = re.fullmatch(r"auto|local|[^-=][^=]*:\d+|\w+://.*|[\d.]{7,}|localhost", text)
    return bool(looks_like_one) and not Path(text).exists()


def require_ray(address: str | None, workers: int | None) -> None:
    if workers is not None and address is None:
        raise typer.BadParameter("--workers counts Ray's workers, so it needs --ray.")
