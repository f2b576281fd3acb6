"""Which lists of files or lines that a run made for a `forEach` would now be others."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dagdispatch.caching.sources import Sources
from dagdispatch.disk import graph_folder
from dagdispatch.manifest.listers import LISTS
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.records import Record, Row
from dagdispatch.model.references import expand, texts_of
from dagdispatch.model.results import loaded
from dagdispatch.model.states import SUCCESS
from dagdispatch.model.task import Task
from dagdispatch.queries.results import json_or_null
from dagdispatch.session import Session
from dagdispatch.state.stored import RunInfo
from dagdispatch.worker import listing
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.paths import folder_in_view


class Lists:
    def __init__(
        self, session: Session, run: RunInfo, rows: Mapping[str, Row], records: Mapping[str, Record]
    ) -> None:
        self._session = session
        self._run = run
        self._result = partial(session.runs.reader.result, run.id)
        done = (
            rows[id].task for id in records.keys() & rows.keys() if records[id].state == SUCCESS
        )
        self._listers = [task for task in done if (task.call or "").startswith(LISTS)]

    def resting_on(self, paths: Collection[str], links: Mapping[str, str]) -> Iterator[str]:
        """In a shipped run, of which these paths were edited."""
        for task, given in self._with_arguments():
            folder = folder_in_view(task)
            if Sources("", folder, texts_of(given), (), (), {}).include(paths, links):
                yield task.id

    def changed_here(self) -> Iterator[str]:
        """In a run that is not shipped. Files that are gone altogether were cleaned up if it is
        local; on a fleet they may be where only the workers see them."""
        home = graph_folder(self._run.path) if self._run.path else os.getcwd()
        load = partial(json_or_null, self._session.storage)
        for task, given in self._with_arguments():
            read = getattr(listing, (task.call or "").removeprefix(LISTS))
            now = None
            with suppress(TaskError):
                now = read(given, os.path.join(home, task.cwd or "."))
            if now != loaded(self._result(task.id), load) if now else self._session.server.shared:
                yield task.id

    def _with_arguments(self) -> Iterator[tuple[Task, Any]]:
        for task in self._listers:
            with suppress(ExpansionError):
                yield task, expand(task.args, lookup_for(task, self._run.params, self._result))[0]
