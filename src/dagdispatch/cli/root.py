"""The `dagdispatch` command: it finds a subcommand, and turns errors into exit codes."""

from importlib import import_module
from typing import Any

import click

from dagdispatch import __version__
from dagdispatch.errors import DagDispatchError

# Each command is the function of its name in this module of `dagdispatch.cli`. The modules import
# redis, rq and pydantic only inside a command, so that `--help` stays quick.
COMMANDS: dict[str, str] = {
    "validate": "validate",
    "schema": "validate",
    "plan": "plan",
    "graph": "plan",
    "dispatcher": "dispatcher",
    "worker": "worker",
    "report": "report",
    "workers": "operations",
    "locks": "operations",
    "cap": "operations",
    "doctor": "operations",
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

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DagDispatchError as error:
            click.echo(error, err=True)
            ctx.exit(error.exit_code)


@click.group(cls=Root)
@click.version_option(__version__)
def main() -> None:
    """Run a graph of tasks on a fleet of workers, or on this machine."""
