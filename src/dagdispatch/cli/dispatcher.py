"""The `dispatcher` command."""

import signal

import click

from dagdispatch.cli.options import log_options, probe_options, server_options, shared_server


@click.command()
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="MODULE",
    help="Import this module first, to register trigger rules, sorters and filters.",
)
@probe_options("metrics", "/metrics, /healthz and /readyz")
@server_options
@log_options
def dispatcher(
    plugins: tuple[str, ...], port: int | None, host: str, url: str | None, namespace: str
) -> None:
    """Decide what runs next, for every run on a shared server.

    Start two or more: one leads, and the others stand by.

    \b
    Example:
      dagdispatch dispatcher --redis-url redis://localhost:6379
    """
    from dagdispatch.dispatcher.service import Dispatcher
    from dagdispatch.readiness.plugins import load_plugins

    load_plugins(plugins)
    service = Dispatcher(shared_server(url, namespace))
    if port:
        from dagdispatch.dashboard.probes import start_probes

        start_probes(service.server, host, port, service.alive, metrics=True)
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: service.stop())
    service.run()
