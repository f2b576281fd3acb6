"""The `dagdispatch` command: it finds a subcommand, and turns errors into exit codes."""

import errno
from importlib import import_module
from typing import Any

import click

from dagdispatch.cli.options import server_options
from dagdispatch.cli.terminal import INTERRUPTED, discard_unread_output, prepare_streams, say
from dagdispatch.errors import DagDispatchError, ServerError
from dagdispatch.phrases import printable, quoted
from dagdispatch.version import __version__

# Each command is the function of its name in this module of `dagdispatch.cli`. The modules import
# redis, rq and pydantic only inside a command, so that `--help` stays quick.
COMMANDS: dict[str, str] = {
    "submit": "submit",
    "wait": "submit",
    "retry": "submit",
    "status": "status",
    "why": "status",
    "runs": "status",
    "logs": "logs",
    "events": "logs",
    "pull": "pull",
    "debug": "debug",
    "cancel": "steer",
    "delete": "steer",
    "pause": "steer",
    "resume": "steer",
    "mark": "steer",
    "claim": "steer",
    "validate": "validate",
    "schema": "validate",
    "plan": "plan",
    "graph": "plan",
    "dispatcher": "services",
    "worker": "services",
    "dashboard": "services",
    "report": "report",
    "workers": "operations",
    "locks": "operations",
    "cap": "operations",
    "doctor": "operations",
    "schedule": "schedule",
    "backfill": "backfill",
    "history": "history",
}
_GROUPS = {
    "Run a graph": "submit wait",
    "Look at a run": "status why logs debug pull events runs report dashboard",
    "Steer a run": "retry cancel pause resume mark claim delete",
    "Run it over time": "schedule backfill history",
    "Check a file, with no server": "validate plan graph schema",
    "Operate a fleet": "dispatcher worker workers locks cap doctor",
}
# What these print is all that they do, so nothing has failed if its reader leaves, as `head` does.
_ONLY_PRINT = {"status", "why", "runs", "logs", "events", "report", "history", "graph", "schema"}
# What other tools call our commands.
_SYNONYMS = {
    "run": "submit",
    "start": "submit",
    "ls": "runs",
    "list": "runs",
    "stop": "cancel",
    "kill": "cancel",
    "rm": "delete",
    "check": "validate",
    "lint": "validate",
    "explain": "why",
}


class Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"dagdispatch.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in COMMANDS and not name.startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {quoted(name)}.{_hint(name)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _GROUPS.items():
            commands = {name: self.get_command(ctx, name) for name in names.split()}
            rows = [
                (f"{name:<10}", command.get_short_help_str(formatter.width - 16))
                for name, command in commands.items()
                if command
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        prepare_streams()
        try:
            return super().invoke(ctx)
        except DagDispatchError as error:
            say(str(error).split("\n"), err=True)
            ctx.exit(error.exit_code)
        except BrokenPipeError:
            if ctx.invoked_subcommand not in _ONLY_PRINT or not discard_unread_output():
                raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG):
                raise
            say([f"Cannot write {error.filename or 'a file'}: {error.strerror}."], err=True)
            ctx.exit(ServerError.exit_code)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def _hint(name: str) -> str:
    from difflib import get_close_matches

    if name.endswith((".yaml", ".yml", ".json", ".py")):
        return f" To run it: dagdispatch submit {printable(name)}"
    close = [_SYNONYMS[name]] if name in _SYNONYMS else get_close_matches(name.lower(), COMMANDS)
    return f" Did you mean {quoted(close[0])}?" if close else ""


@click.group(cls=Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@server_options
def main(url: str | None, namespace: str) -> None:
    """Run a graph of tasks on a fleet of workers, or on this machine.

    \b
    Example:
      dagdispatch submit graph.yaml
    """
