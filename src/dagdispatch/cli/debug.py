"""`dagdispatch debug`."""

import click

from dagdispatch.errors import UsageError


@click.command()
def debug() -> None:
    """Run one task of a run here, in this terminal."""
    raise UsageError("debug is not built yet.")
