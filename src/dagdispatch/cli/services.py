"""`dispatcher`, `worker` and `dashboard`: the commands that run until they are stopped."""

import logging
import os
import signal
import sys

import click

from dagdispatch.cli.options import (
    Duration,
    Size,
    log_options,
    offer_option,
    probe_options,
    server_options,
    shared_session,
)
from dagdispatch.errors import UsageError

_TOKEN = "DAGDISPATCH_DASHBOARD_TOKEN"


@click.command()
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="MODULE",
    help="Import this module first, to register trigger rules, sorters and filters.",
)
@click.option(
    "--storage",
    metavar="URL",
    envvar="DAGDISPATCH_STORAGE",
    show_envvar=True,
    help="Where files, whole logs and large results go: a path, s3://, gs:// or az://."
    "  [default: what was last given, or else Redis]",
)
@click.option(
    "--storage-limit",
    type=Size(),
    envvar="DAGDISPATCH_STORAGE_LIMIT",
    show_envvar=True,
    help="How much storage may hold, as in 50GiB. 0 lifts it.",
)
@probe_options("metrics", "/metrics, /healthz and /readyz")
@server_options
@log_options
def dispatcher(
    plugins: tuple[str, ...],
    storage: str | None,
    storage_limit: int | None,
    port: int | None,
    host: str,
    url: str | None,
    namespace: str,
) -> None:
    """Decide what runs next, for every run on a shared server.

    Start two or more: one leads, and the others stand by.

    \b
    Example:
      dagdispatch dispatcher --redis-url redis://localhost:6379
    """
    from dagdispatch.dispatcher.service import Dispatcher
    from dagdispatch.model.plugins import load_plugins

    try:
        load_plugins(plugins)
    except UsageError as error:
        if not isinstance(error.__cause__, ImportError | SyntaxError):
            error.exit_code = 1  # No wrong setting: a restart may mend it.
        raise
    session = shared_session(url, namespace)
    service = Dispatcher(session.server, storage=storage, storage_limit=storage_limit)
    if port:
        from dagdispatch.dashboard.probes import start_probes

        start_probes(session, host, port, service.alive, metrics=True)
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: service.stop())
    service.run()


@click.command()
@click.option(
    "-j",
    "--slots",
    type=click.IntRange(min=1),
    metavar="N",
    envvar="DAGDISPATCH_WORKER_SLOTS",
    show_envvar=True,
    help="How many tasks to run at once.  [default: the number of CPUs]",
)
@click.option(
    "-q",
    "--queue",
    "queues",
    metavar="QUEUE",
    multiple=True,
    default=["default"],
    show_default=True,
    envvar="DAGDISPATCH_WORKER_QUEUES",
    show_envvar=True,
    help="A queue to serve; repeat it for several.",
)
@click.option(
    "--import",
    "imports",
    metavar="MODULE",
    multiple=True,
    envvar="DAGDISPATCH_WORKER_IMPORTS",
    show_envvar=True,
    help="Import this in each process before its first call, to set an application up.",
)
@click.option(
    "--shared-dir",
    type=click.Path(file_okay=False),
    envvar="DAGDISPATCH_SHARED_DIR",
    show_envvar=True,
    help="Where runs that are not shipped keep their files; mount it on every host."
    "  [default: a private temporary folder]",
)
@offer_option("What it has for tasks' `requests`", "DAGDISPATCH_WORKER_OFFER")
@click.option(
    "--idle-exit",
    type=Duration(),
    envvar="DAGDISPATCH_WORKER_IDLE_EXIT",
    show_envvar=True,
    help="Leave after this long with nothing to do.",
)
@click.option("--name", help="The start of the worker's name.  [default: host and process id]")
@probe_options("health", "/healthz and /readyz")
@server_options
@log_options
def worker(
    slots: int | None,
    queues: tuple[str, ...],
    imports: tuple[str, ...],
    shared_dir: str | None,
    offer: dict[str, str],
    idle_exit: float | None,
    name: str | None,
    port: int | None,
    host: str,
    url: str | None,
    namespace: str,
) -> None:
    """Run tasks from a shared server.

    Unless a run is shipped, its commands run in the working directory, and its callables are
    imported from there. SIGTERM or Ctrl-C
    lets running tasks finish; a second one stops them and hands them back.

    \b
    Example:
      dagdispatch worker -j 8 -q default -q gpu --redis-url redis://localhost:6379
    """
    from dagdispatch.worker.worker import Worker

    session = shared_session(url, namespace)
    service = Worker(
        session.server, slots, queues, imports, shared_dir, name, offer=offer, idle_exit=idle_exit
    )

    def serve_health() -> None:
        if port:
            from dagdispatch.dashboard.probes import start_probes

            start_probes(session, host, port, service.alive, metrics=False)

    service.run(serve_health)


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
    envvar=_TOKEN,
    show_envvar=True,
    metavar="TOKEN",
    help="What visitors must give. Prefer the variable: other users can read a command line."
    " Without one, only you get in.",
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
    from dagdispatch.dashboard.guard import admit_only_this_user
    from dagdispatch.dashboard.serving import is_loopback, listen

    token = (token or "").strip()
    os.environ.pop(_TOKEN, None)  # A local run that is started here gets this environment.
    if not (token or is_loopback(host)):
        raise UsageError(
            f"On {host!r} other machines could read logs and cancel runs, so it needs a token. "
            f"Set {_TOKEN}, for example to the output of `openssl rand -hex 32`."
        )
    client = Client(url, namespace)
    app = create_app(client, token)
    if not token:
        admit_only_this_user(app)
    listener = listen(app, host, port, any_name=bool(token))
    log = logging.getLogger("dagdispatch.dashboard")
    log.info("The dashboard of %s is at %s", client.session.server, listener.url)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    listener.serve()
