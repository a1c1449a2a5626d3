"""An engine as a Ray Serve application."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tensorkiln.engine import errors
from tensorkiln.engine.errors import DeviceError, KilnError, OptionError
from tensorkiln.serve.cluster import connected, import_ray, last_line, place
from tensorkiln.serve.replica import MOST_QUEUED, MOST_THREADS, Replica, Settings
from tensorkiln.serve.shared_engine import SharedEngine

_APPLICATION = "tensorkiln"
_WATCH_SECONDS = 5


@contextlib.contextmanager
def serving(content: bytes, settings: Settings) -> Iterator[tuple[dict[str, Any], Callable[[], NoReturn]]]:
    """As `local_server.serving`, on the cluster at `settings.address`."""
    serve = import_ray("ray.serve")
    if not (port := settings.port):
        raise OptionError("Port 0 cannot be chosen on another cluster.", "Name a port with --port.")
    logging.getLogger("ray.serve").disabled = True  # in this process, where it only narrates
    with connected(settings.address) as ray:
        # Ray Serve has one HTTP address for a cluster. A second start would listen wherever the first does.
        if serve.status().proxies:
            raise OptionError(
                "Ray Serve already runs on this cluster, with a host and port of its own.",
                hint="Stop it with `serve shutdown`, or leave out --ray to serve on this machine.",
            )
        placement = place(ray, settings.device, settings.replicas, threads=MOST_THREADS)
        replica = serve.deployment(
            serve.ingress()(_deployment_class(settings, placement.threads)),
            name=settings.name,
            num_replicas=placement.workers,
            ray_actor_options=placement.resources,
            max_ongoing_requests=max(2 * settings.max_batch, 16),
            max_queued_requests=MOST_QUEUED,
            max_constructor_retry_count=1,
        )
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        try:
            serve.start("HeadOnly", {"host": settings.host, "port": port}, logging_config=quiet)
            application = replica.bind(SharedEngine.of(content, placement, settings.recompile))
            try:
                handle = serve.run(application, name=_APPLICATION, logging_config=quiet)
            except RuntimeError as error:
                raise _start_failure(serve, error) from error
            rows = handle.batch_rows.remote().result()
            yield settings.describe(port, placement.device, placement.workers, rows), _watch
        finally:
            serve.shutdown()


def _watch() -> NoReturn:
    """Waits for a signal. Ray Serve replaces replicas itself, so only the application's end is an error."""
    serve = import_ray("ray.serve")
    while _APPLICATION in serve.status().applications:
        time.sleep(_WATCH_SECONDS)
    raise DeviceError("The server was removed from its Ray cluster.", "Start it again.")


def _deployment_class(settings: Settings, threads: int) -> type:
    class Deployment:
        def __init__(self, shared: SharedEngine) -> None:
            self._replica = Replica(shared.open(), settings, threads)

        def __serve_build_asgi_app__(self) -> Any:
            return self._replica.application()

        def batch_rows(self) -> int:
            return self._replica.batch_rows

        def check_health(self) -> None:
            if self._replica.fault:
                raise self._replica.fault

    return Deployment


def _start_failure(serve: Any, error: RuntimeError) -> KilnError:
    """Ray Serve keeps only the text of a replica's traceback, in the deployment's status."""
    application = serve.status().applications.get(_APPLICATION)
    told = "\n".join(each.message for each in application.deployments.values()) if application else ""
    found = re.findall(rf"^{re.escape(errors.__name__)}\.(\w+): (.*)\n?(.*)", told, re.MULTILINE)
    if not found:
        return DeviceError(f"The server did not start: {last_line(error)}", "See the logs in /tmp/ray.")
    kind, message, hint = found[-1]
    failure: KilnError = getattr(errors, kind)(message, hint)
    return failure
