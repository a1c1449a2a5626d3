"""`tensorkiln bench`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import console, options
from tensorkiln.engine.errors import OptionError, did_you_mean

if TYPE_CHECKING:
    from tensorkiln.engine.schema import TensorSpec


def bench(
    engine: options.EnginePath,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="Real inputs, as for `run`. Default: random numbers."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SHAPE", help="Such as x=8x3x224x224.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The first dimension of the inputs.")
    ] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: about two seconds' worth.")
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Runs ahead of the timed ones.")] = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each layer.")] = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    recompile: options.Recompile = False,
    as_json: options.Json = False,
) -> None:
    """Time an engine."""
    from tensorkiln.builder.loading import load
    from tensorkiln.cli.tensors import read_feeds
    from tensorkiln.runtime.inputs import example_feeds

    if inputs and (shape or batch):
        raise OptionError("Real inputs have their own shapes.", hint="Leave out --shape and --batch.")
    with load(engine, device, threads=threads, recompile=recompile) as loaded:
        if inputs:
            feeds = read_feeds(loaded, inputs)
        else:
            feeds = example_feeds(loaded.inputs, _shapes(loaded.inputs, options.named_shapes(shape), batch))
        result = {
            "device": loaded.device,
            "precision": loaded.precision,
            "shapes": {name: array.shape for name, array in feeds.items()},
            **loaded.benchmark(feeds, runs=runs, warmup=warmup),
        }
        samples = next((len(array) for array in feeds.values() if array.ndim > 1), 1)
        result["samples_per_second"] = (
            1e3 * samples / (result["on_device_ms"] or result["host_to_host_ms"])["median"]
        )
        if profile:
            result["profile"] = list(map(dataclasses.asdict, loaded.profile(feeds)))
    if as_json:
        console.say_json(result)
    else:
        _say(result)


def _shapes(
    specs: Sequence[TensorSpec], named: Mapping[str, str], batch: int | None
) -> dict[str, tuple[int, ...]]:
    from tensorkiln.options import parse_range
    from tensorkiln.runtime.inputs import check_shapes, example_shapes

    shapes = example_shapes(specs, {name: parse_range(name, text).opt for name, text in named.items()})
    for name in named.keys() - shapes.keys():
        raise OptionError(f"The engine has no input {name!r}.", did_you_mean(name, shapes))
    if batch:
        dynamic = [spec for spec in specs if spec.shape and isinstance(spec.shape[0], str)]
        for spec in dynamic or specs:
            shapes[spec.name] = (batch, *shapes[spec.name][1:])
    check_shapes(specs, list(shapes.values()))
    return shapes


def _say(result: Mapping[str, Any]) -> None:
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in result["shapes"].items())
    rows = [("Engine", f"{result['precision']} on {result['device']}, {shapes}, {result['runs']} runs")]
    for heading, key in (("On the device", "on_device_ms"), ("Host to host", "host_to_host_ms")):
        if times := result[key]:
            rows.append((heading, "median {median:.3f} ms, min {min:.3f}, p99 {p99:.3f}".format(**times)))
    console.say_table([*rows, ("Throughput", f"{result['samples_per_second']:,.1f} samples a second")])
    if "profile" not in result:
        return
    total = sum(row["microseconds"] for row in result["profile"]) or 1
    table = [("µs", "share", "of arithmetic", "of bandwidth", "roofline", "precision", "kernel", "layers")]
    for row in result["profile"]:
        arithmetic, bandwidth = (
            "" if share is None else f"{share:.0%}"
            for share in (row["arithmetic_share"], row["bandwidth_share"])
        )
        time, names = row["microseconds"], row["layers"]
        layers = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        kernel = row["kernel"] or row["device"]
        limits = arithmetic, bandwidth, f"{row['roofline_ratio']:.1f}×" if row["roofline_ratio"] else ""
        table.append((f"{time:.1f}", f"{time / total:.1%}", *limits, row["precision"], kernel, layers))
    console.say()
    limits_known = any(row[2] or row[3] for row in table[1:])
    console.say_table(
        table if limits_known else [row[:2] + row[5:] for row in table], range(5 if limits_known else 2)
    )
