"""The `worker` command."""

import click

from dagdispatch.cli.options import log_options, probe_options, server_options, shared_server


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
    help="Where runs keep their files; mount it on every host."
    "  [default: a private temporary folder]",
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
    name: str | None,
    port: int | None,
    host: str,
    url: str | None,
    namespace: str,
) -> None:
    """Run tasks from a shared server.

    Commands run in the working directory, and callables are imported from it. SIGTERM or Ctrl-C
    lets running tasks finish; a second one stops them and hands them back.

    \b
    Example:
      dagdispatch worker -j 8 -q default -q gpu --redis-url redis://localhost:6379
    """
    from dagdispatch.worker.supervisor import Worker

    server = shared_server(url, namespace)
    service = Worker(server, slots, queues, imports, shared_dir, name)

    def serve_health() -> None:
        if port:
            from dagdispatch.dashboard.probes import start_probes

            start_probes(server, host, port, service.alive, metrics=False)

    service.run(serve_health)
