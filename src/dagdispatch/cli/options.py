"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dagdispatch.cli.logs_setup import configure_logging
from dagdispatch.errors import UsageError

if TYPE_CHECKING:
    from dagdispatch.store.server import Server

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
log_options = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="DAGDISPATCH_LOG_FORMAT",
    show_envvar=True,
    expose_value=False,
    callback=lambda _context, _option, value: configure_logging(value),
    help="How to write log lines.",
)


def server_options(command: F) -> F:
    """Pass `url` and `namespace` to the command."""
    url = click.option(
        "--redis-url",
        "url",
        metavar="URL",
        envvar="DAGDISPATCH_REDIS_URL",
        show_envvar=True,
        help="A shared server.",
    )
    namespace = click.option(
        "--namespace",
        default="default",
        envvar="DAGDISPATCH_NAMESPACE",
        show_envvar=True,
        help="A separate world on that server.",
    )
    return url(namespace(command))


def probe_options(name: str, what: str) -> Callable[[F], F]:
    """`--NAME-port` and `--NAME-host`. They pass `port` and `host` to the command."""
    port = click.option(
        f"--{name}-port", "port", type=click.IntRange(1, 65535), metavar="N", help=f"Serve {what}."
    )
    host = click.option(
        f"--{name}-host",
        "host",
        default="127.0.0.1",
        show_default=True,
        metavar="HOST",
        help="The address to serve them on.",
    )
    return lambda command: port(host(command))


def shared_server(url: str | None, namespace: str) -> Server:
    """The server of a long-running process."""
    from dagdispatch.store.server import Server

    if not url:
        raise UsageError(
            "This command needs a shared server: pass --redis-url or set DAGDISPATCH_REDIS_URL. "
            "Without one, `dagdispatch submit` starts all that it needs by itself."
        )
    return Server(url, namespace)
