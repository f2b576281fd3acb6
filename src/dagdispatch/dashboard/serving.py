"""Puts an application on a port."""

import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Final, NamedTuple
from urllib.parse import quote, urlsplit

from flask import Flask, Response, request
from waitress.server import create_server

from dagdispatch.errors import UsageError

THREADS: Final = 8
"""Enough that requests which wait for a silent server leave some for `/healthz`."""
MOST_REQUEST_BYTES: Final = 64 * 1024


class Listener(NamedTuple):
    url: str
    serve: Callable[[], None]


def plain(text: str, status: int = 200) -> Response:
    return Response(text + "\n", status, mimetype="text/plain")


def download(name: str, parts: Iterator[bytes], size: int | None = None) -> Response:
    """A browser saves it, and never shows or runs it. Trouble with the first part is raised."""
    response = Response(chain([next(parts, b"")], parts), mimetype="application/octet-stream")
    encoded = quote(name, safe="", errors="replace")
    response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{encoded}"
    if size is not None:
        response.content_length = size
    return response


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(app: Flask, host: str, port: int, *, any_name: bool = False) -> Listener:
    """`any_name` is for an application that asks for a token."""
    if is_loopback(host) and not any_name:
        app.before_request(_refuse_other_hosts)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(f"Cannot listen on {host!r}, port {port}: {reason}.") from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = create_server(
        app,
        sockets=[bound],
        threads=THREADS,
        ident="dagdispatch",
        max_request_body_size=MOST_REQUEST_BYTES,
        # A worker with many slots has more open files than `select` takes.
        asyncore_use_poll=True,
    )
    shown = f"[{host}]" if family == socket.AF_INET6 else host
    return Listener(f"http://{shown}:{bound.getsockname()[1]}/", server.run)


def _refuse_other_hosts() -> Response | None:
    """A site whose name was pointed at 127.0.0.1 (DNS rebinding) still sends that name."""
    try:
        if is_loopback(urlsplit(f"//{request.host}").hostname or ""):
            return None
    except ValueError:
        pass
    return plain("This server answers only to localhost and loopback addresses.", 403)
