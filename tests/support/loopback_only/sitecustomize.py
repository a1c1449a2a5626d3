"""With this folder on PYTHONPATH, Python refuses every address but loopback, and notes the attempt."""

import os
import socket
import sys

_NEAR = (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname())


def _audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _NEAR:
        with open(os.environ["REFUSED_ADDRESSES"], "a") as log:  # noqa: PTH123
            print(event, host, sys.argv[:1], file=log)
        raise PermissionError(f"{host} is not loopback")


sys.addaudithook(_audit)
