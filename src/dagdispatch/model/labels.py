"""What a run is called wherever it is shown, and a task in its history."""

import json
import re
from collections.abc import Mapping
from typing import Any, Final

_LONGEST_VALUE: Final = 32
_LONGEST_PARAMS: Final = 72


def param_text(value: Any) -> str:
    """A parameter's value as `-p` takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def run_label(name: str, tick: str | None, params: Mapping[str, Any]) -> str:
    """Its name with its tick, or else with as much of its parameters as fits on a line.

    >>> run_label("elt", None, {"day": 3, "region": "eu"})
    'elt day=3 region=eu'
    """
    if tick:
        return f"{name}@{tick}"
    pairs = (f"{key}={cut(param_text(value), _LONGEST_VALUE)}" for key, value in params.items())
    return f"{name} {cut(' '.join(pairs), _LONGEST_PARAMS)}" if params else name


def family(task: str) -> str:
    """What the instances of a matrix, or the items of a `forEach`, have in common.

    >>> family("shard[3]/load[os=linux]")
    'shard/load'
    """
    return (re.sub(r"\[[^]]*\]", "", task) or task) if "[" in task else task


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
