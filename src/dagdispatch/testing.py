"""For unit tests of tasks that use `dagdispatch.context()`."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from dagdispatch.errors import UsageError
from dagdispatch.model.states import SUCCESS
from dagdispatch.worker import current
from dagdispatch.worker.current import Context

__all__ = ["context"]


@contextmanager
def context(
    *,
    params: Mapping[str, Any] | None = None,
    matrix: Mapping[str, Any] | None = None,
    item: Any = None,
    results: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Mapping[str, Any]] | None = None,
    run_id: str = "test",
    task_id: str = "test",
    attempt: int = 1,
    fence: int = 1,
    run_dir: str | os.PathLike[str] | None = None,
    root_dir: str | os.PathLike[str] | None = None,
) -> Iterator[Context]:
    """Within it, `dagdispatch.context()` gives these values.

    `results` is short for `inputs` that succeeded. By default `run_dir` is a temporary folder.
    """
    plain = {"state": SUCCESS, "result": None, "error": None}
    given = {id: {"result": result} for id, result in (results or {}).items()} | dict(inputs or {})
    for id, each in given.items():
        if not (isinstance(each, Mapping) and each.keys() <= plain.keys()):
            raise UsageError(
                f"An input has a state, a result and an error, unlike that of {id!r}. "
                "For a result alone, use results={ID: VALUE}."
            )
    with ExitStack() as stack:
        folder = Path(run_dir or stack.enter_context(tempfile.TemporaryDirectory()))
        made_up = SimpleNamespace(
            run_id=run_id,
            task_id=task_id,
            attempt=attempt,
            fence=fence,
            params=dict(params or {}),
            matrix=dict(matrix or {}),
            item=item,
            inputs={id: {**plain, **each} for id, each in given.items()},
            run_dir=folder,
            root_dir=Path(root_dir or folder),
        )
        stack.callback(setattr, current, "running", current.running)
        current.running = cast(Context, made_up)
        yield current.running
