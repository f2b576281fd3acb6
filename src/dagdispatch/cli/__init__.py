"""The command line: click commands and rendering, no logic."""

from dagdispatch.cli.root import main

__all__ = ["main"]
