"""`tensorkiln serve`."""

from __future__ import annotations

import contextlib
import sys
import warnings
from typing import Annotated

import typer

from tensorkiln.cli import console, options, ray_options
from tensorkiln.engine.progress import KilnWarning


def serve(
    engine: options.EnginePath,
    name: ray_options.ModelName = None,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Where to listen. 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    replicas: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Copies of the engine. Default: up to 4 for each GPU, or one for 8 CPUs."
        ),
    ] = None,
    max_batch: ray_options.MaxBatch = 32,
    max_delay: Annotated[
        float, typer.Option(min=0, max=60_000, metavar="MS", help="How long a request waits for others.")
    ] = 0,
    max_request_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Larger requests are answered with 413.")
    ] = "64MiB",
    ray: Annotated[
        str | None,
        typer.Option("--ray", metavar="[ADDRESS]", help="Serve on the Ray cluster at HOST:PORT, or auto."),
    ] = None,
    device: options.Device = "auto",
    recompile: options.Recompile = False,
    as_json: options.Json = False,
) -> None:
    """Serve an engine over HTTP: tensors by the Open Inference Protocol, and images to results."""
    from tensorkiln.engine.memory import parse_bytes
    from tensorkiln.runtime.devices import DeviceChoice
    from tensorkiln.serve import cluster, local_server, protocol, ray_server, triton
    from tensorkiln.serve.replica import Settings
    from tensorkiln.serve.shared_engine import read_for_workers

    DeviceChoice.parse(device)
    settings = Settings(
        name=triton.model_name(name, engine),
        host=host.strip().strip("[]") or "127.0.0.1",
        port=port,
        address=ray,
        device=device,
        replicas=replicas,
        max_batch=max_batch,
        max_delay=max_delay / 1000 if max_delay > 0 else 0,
        request_bytes=parse_bytes(max_request_size, "--max-request-size"),
        recompile=recompile,
    )
    content, data = read_for_workers(engine)
    for spec in (*data.inputs, *data.outputs):
        protocol.describe(spec)
    if not cluster.is_loopback(settings.host):
        message = f"The server has no authentication: whoever can reach {settings.host} can run the engine."
        warnings.warn(message, KilnWarning, stacklevel=1)
    server = local_server if ray in (None, cluster.LOCAL) else ray_server
    console.tell("Starting the server")
    with server.serving(content, settings) as (about, watch), contextlib.suppress(KeyboardInterrupt):
        if as_json:
            console.say_json(about)
        else:
            batching = (
                f"batches of up to {about['max_batch']}" if about["max_batch"] else "each request alone"
            )
            console.say(f"Serving {about['url']}/v2/models/{about['model']}")
            console.say(
                f"Replicas: {about['replicas']} on {about['device']}, running {batching}. Ctrl-C stops."
            )
        sys.stdout.flush()
        watch()
