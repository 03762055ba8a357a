"""Opening the port that clients connect to."""

import errno
import socket

from twinpool.proto.errors import StartupError

BACKLOG = 4096


def open_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} on {host} is in use; choose another with --port"
            ) from None
        cause = str(error.strerror or error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from None
