"""Graph files and graphs built in code, checked: `load` reads one, `prepare` binds it."""

from dagdispatch.manifest.checker import load
from dagdispatch.manifest.prepare import prepare

__all__ = ["load", "prepare"]
