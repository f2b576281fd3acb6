"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dagdispatch.cli.log_format import configure_logging
from dagdispatch.collector import importing
from dagdispatch.errors import DagDispatchError, UsageError
from dagdispatch.phrases import printable, quoted

if TYPE_CHECKING:
    from dagdispatch.client.client import Client
    from dagdispatch.client.handle import RunHandle
    from dagdispatch.session import Session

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
param_option = click.option(
    "-p", "--param", "params", multiple=True, metavar="K=V", help="Set a parameter."
)

exec_option = click.option(
    "--exec", metavar="CMD", help="The command of tasks that have no action."
)


def _offers(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.partition("=") for each in given]
    offer = {name.strip().lower(): value for name, _, value in pairs}
    if not all(sign for _, sign, _ in pairs) or len(offer) < len(pairs):
        raise click.BadParameter("write NAME=AMOUNT or NAME=ID,ID, once for each name.")
    return offer


def offer_option(text: str, envvar: str | None = None) -> Callable[[F], F]:
    return click.option(
        "--offer",
        metavar="NAME=AMOUNT",
        multiple=True,
        callback=_offers,
        envvar=envvar,
        show_envvar=bool(envvar),
        help=f"{text}, as in memory=64Gi or gpu=0,1. cpu, memory and gpu are found by default.",
    )


ship_option = click.option(
    "--ship", is_flag=True, help="Send the graph's folder to the workers, as `ship: true` does."
)
current_env_option = click.option(
    "--current-env",
    is_flag=True,
    help="Let a local run go on even if variables that it had are not set here.",
)

_A_RUN = "A run's id, a unique prefix, its key, or SCHEDULE@TICK."
run_option = click.option(
    "--run", "run_id", metavar="ID", help=f"{_A_RUN} Default: the latest run."
)


class _RunId(click.types.StringParamType):
    def get_missing_message(self, param: click.Parameter, ctx: click.Context | None) -> str:
        rule = "A command that changes a run never guesses which."
        assert ctx is not None
        with (
            suppress(DagDispatchError),
            open_client(ctx.params["url"], ctx.params["namespace"]) as client,
        ):
            for latest in client.runs(1):
                which = printable(f"{latest.label}, {latest.state}")
                return f"{rule}\nFor the latest ({which}), add: --run {latest.run}"
        return f"{rule} `dagdispatch runs` lists them."


steered_run_option = click.option(
    "--run",
    "run_id",
    type=_RunId(),
    metavar="ID",
    required=True,
    help=_A_RUN,
)


class Duration(click.ParamType[float]):
    """Seconds, written as in a graph file."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        from dagdispatch.manifest.values import BadValueError, duration

        try:
            return duration(value)
        except BadValueError as error:
            self.fail(f"it {error}. {error.hint or ''}", param, ctx)


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from dagdispatch.model.values import in_bytes

        if (size := in_bytes(str(value))) is None:
            self.fail(f"{quoted(value)} is not a size. Write 500M, 20GiB or 1T.", param, ctx)
        return size


def _or_before_the_command(context: click.Context, option: click.Parameter, value: Any) -> Any:
    """A flag after the command wins, then one before it, then the environment."""
    root = context.find_root()
    for level in (context, root):
        if level.get_parameter_source(option.name) is click.core.ParameterSource.COMMANDLINE:
            return value if level is context else root.params[option.name]
    return value


def server_options(command: F) -> F:
    """Pass `url` and `namespace` to the command. Eager, so that other options can use them."""
    url = click.option(
        "--redis-url",
        "url",
        metavar="URL",
        envvar="DAGDISPATCH_REDIS_URL",
        show_envvar=True,
        callback=_or_before_the_command,
        is_eager=True,
        help="A shared server. Without one, runs use a private one on this machine.",
    )
    namespace = click.option(
        "--namespace",
        default="default",
        envvar="DAGDISPATCH_NAMESPACE",
        show_envvar=True,
        callback=_or_before_the_command,
        is_eager=True,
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


def open_client(url: str | None, namespace: str) -> Client:
    """It is imported only now, so that `--help` stays quick."""
    with importing():
        from dagdispatch.client.client import Client
    return Client(url, namespace)


def open_run(url: str | None, namespace: str, run_id: str | None) -> RunHandle:
    """A run, through a client that is closed when the command ends."""
    return click.get_current_context().with_resource(open_client(url, namespace)).run(run_id)


def shared_session(url: str | None, namespace: str) -> Session:
    """The session of a long-running process."""
    from dagdispatch.session import Session

    if not url:
        raise UsageError(
            "This command needs a shared server: pass --redis-url or set DAGDISPATCH_REDIS_URL. "
            "Without one, `dagdispatch submit` starts all that it needs by itself."
        )
    return Session.at(url, namespace)
