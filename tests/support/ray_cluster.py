"""Ray on loopback: a cluster of two nodes, the `serve` command, and checks that neither reaches further."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

from tensorkiln.serve.cluster import is_loopback, private_nodes

_STORE_BYTES = 400 << 20


@contextlib.contextmanager
def confined():
    """Ray's processes keep their files to themselves, and the block fails if one tried to leave loopback."""
    # Its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder:
        refused = Path(folder, "refused")
        paths = [Path(__file__).with_name("loopback_only"), Path(__file__).parents[2] / "src"]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "REFUSED_ADDRESSES": str(refused),
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(_STORE_BYTES),
        }
        with mock.patch.dict(os.environ, settings):
            yield
        assert not refused.exists(), refused.read_text()


@contextlib.contextmanager
def two_nodes():
    """Each has one CPU, and tells Ray of one GPU, whether or not there is any."""
    with confined(), private_nodes():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(
                    num_cpus=1, num_gpus=1, object_store_memory=_STORE_BYTES, include_dashboard=False
                )
            yield cluster
        finally:
            cluster.shutdown()


def descendants(pid):
    import psutil

    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def open_to_the_network(pid):
    """The sockets of a process and its descendants that are not on loopback."""
    import psutil

    found = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            for socket in process.net_connections("inet"):
                if socket.laddr and not is_loopback(socket.laddr.ip.removeprefix("::ffff:")):
                    found.append((process.cmdline()[:3], socket.laddr, socket.raddr))
    return found


@contextlib.contextmanager
def server(engine, *options):
    """Yields the process of `tensorkiln serve` and its description. It must stop cleanly on SIGTERM."""
    line = [sys.executable, "-m", "tensorkiln", "serve", engine, "--port", "0", "--json", *options]
    with confined(), subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, json.loads("".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}")
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(60)
            finally:
                process.kill()
        assert process.returncode == 0


def post_image(about, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{about['url']}/v2/models/{about['model']}/predict", path.read_bytes(), 60) as answer:
        return json.load(answer)
