"""Brings stored runs into the engine, and keeps what the commits need to know of them."""

import logging
from collections.abc import Sequence

from msgspec import DecodeError, Raw

from dagdispatch.dispatcher.run_plugins import load_own
from dagdispatch.engine.engine import Engine
from dagdispatch.errors import UsageError
from dagdispatch.model.plugins import SHARED
from dagdispatch.state.codec import encode
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.messages import RunContext
from dagdispatch.state.runs import Summary
from dagdispatch.state.stored import RunInfo

log = logging.getLogger("dagdispatch.dispatcher")


class LoadedRuns:
    def __init__(self, engine: Engine, store: Leadership, *, private: bool) -> None:
        self._engine = engine
        self._store = store
        self._private = private
        self.infos: dict[str, RunInfo] = {}
        self.contexts: dict[str, Raw] = {}
        self.command_cursors: dict[str, bytes] = {}

    def rebuild(self, active: Sequence[str]) -> None:
        """Count what is in flight at once; the runs' tasks follow, the small runs first."""
        for summary in self._readable(active):
            self.load(summary)
        jobs, _, cooling = self._store.in_flight()
        for start in cooling:
            self._engine.restore_start(*start)
        for job in jobs.values():
            self._engine.restore(job)

    def summary(self, run: str) -> Summary | None:
        return next(iter(self._readable([run])), None)

    def load_submitted(self, run: str) -> None:
        if (
            run not in self.infos
            and (summary := self.summary(run))
            and summary.header.ended is None
        ):
            self.load(summary)

    def load(self, summary: Summary) -> None:
        info, plugins, problem = summary.info, SHARED, None
        if info.plugins and self._private:
            try:
                plugins = load_own(info.plugins)
            except UsageError as error:
                problem = str(error)
        source = self._store.source(info.id)
        self._engine.load(info.spec, summary.header, summary.counts, source, plugins, problem)
        self.infos[info.id] = info
        context = RunContext(info.name, info.params, info.no_cache, info.resumes)
        self.contexts[info.id] = Raw(encode(context))
        self.command_cursors[info.id] = summary.cursor

    def forget(self, run: str) -> RunInfo:
        del self.contexts[run], self.command_cursors[run]
        return self.infos.pop(run)

    def _readable(self, runs: Sequence[str]) -> list[Summary]:
        """One run that cannot be read must not stop every leader, and so every other run."""
        try:
            return self._store.summaries(runs)
        except DecodeError as error:
            if len(runs) == 1:
                log.error("Leaving run %s aside, since it cannot be read: %s.", runs[0], error)
                return []
        return [summary for run in runs for summary in self._readable([run])]
