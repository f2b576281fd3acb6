"""The plugins that a local run brings: checked here, and loaded by its dispatcher."""

import os
import sys
from collections.abc import Sequence
from runpy import run_path

from dagdispatch.errors import UsageError
from dagdispatch.graph.errors import printable, quoted
from dagdispatch.readiness.plugins import load_plugins


def plugin_files(plugins: Sequence[str]) -> tuple[str, ...]:
    """Load each module or .py file here, so that a bad one is refused now, and give its path."""
    return tuple(map(_plugin_file, [plugins] if isinstance(plugins, str) else plugins))


def _plugin_file(plugin: str) -> str:
    if plugin.endswith(".py"):
        try:
            run_path(plugin)
        except (Exception, SystemExit) as error:
            why = f"The plugin {quoted(plugin)} cannot be loaded: {type(error).__name__}: {error}."
            raise UsageError(printable(why)) from error
        return os.path.abspath(plugin)
    load_plugins([plugin])
    if not (file := getattr(sys.modules[plugin], "__file__", None)):
        raise UsageError(f"The plugin {quoted(plugin)} has no file. Name a module or a .py file.")
    return os.path.abspath(str(file))
