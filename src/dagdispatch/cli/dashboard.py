"""The `dashboard` command."""

import logging
import signal
import sys

import click

from dagdispatch.cli.options import log_options, server_options
from dagdispatch.errors import UsageError


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    metavar="N",
    help="The port to listen on; 0 takes a free one.  [default: 8080]",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="HOST",
    help="The address to listen on. Any but loopback needs a token.",
)
@click.option(
    "--token",
    envvar="DAGDISPATCH_DASHBOARD_TOKEN",
    show_envvar=True,
    metavar="TOKEN",
    help="What visitors must give. Prefer the variable: other users can read a command line.",
)
@server_options
@log_options
def dashboard(port: int, host: str, token: str | None, url: str | None, namespace: str) -> None:
    """Serve a live web page of runs and workers, and /metrics.

    \b
    Example:
      dagdispatch dashboard --port 8080
    """
    from dagdispatch.client.client import Client
    from dagdispatch.dashboard.app import create_app
    from dagdispatch.dashboard.serving import is_loopback, listen

    token = (token or "").strip()
    if not (token or is_loopback(host)):
        raise UsageError(
            f"On {host!r} other machines could read logs and cancel runs, so it needs a token. "
            "Set DAGDISPATCH_DASHBOARD_TOKEN, for example to the output of `openssl rand -hex 32`."
        )
    client = Client(url, namespace)
    listener = listen(create_app(client, token), host, port)
    log = logging.getLogger("dagdispatch.dashboard")
    log.info("The dashboard of %s is at %s", client.session.server, listener.url)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    listener.serve()
