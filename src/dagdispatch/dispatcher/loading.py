"""Brings stored runs into the engine, and keeps what the commits need to know of them."""

from collections.abc import Sequence

from msgspec import Raw

from dagdispatch.dispatcher.run_plugins import load_own
from dagdispatch.engine.engine import Engine
from dagdispatch.errors import UsageError
from dagdispatch.model.plugins import SHARED
from dagdispatch.state.codec import encode
from dagdispatch.state.commit import RunCodec
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.messages import RunContext
from dagdispatch.state.runs import Summary
from dagdispatch.state.stored import RunInfo


class LoadedRuns:
    def __init__(self, engine: Engine, store: Leadership, *, private: bool) -> None:
        self._engine = engine
        self._store = store
        self._private = private
        self.infos: dict[str, RunInfo] = {}
        self.codecs: dict[str, RunCodec] = {}
        self.command_cursors: dict[str, bytes] = {}

    def rebuild(self, active: Sequence[str]) -> Sequence[str]:
        """Count what is in flight at once; the runs' tasks follow, the small runs first.

        Give the tokens of the jobs that cannot be read.
        """
        jobs, _, cooling, damaged = self._store.in_flight()
        summaries = {summary.info.id: summary for summary in self._store.summaries(active)}
        for run in dict.fromkeys([*active, *(job.run for job in jobs.values())]):
            self.load(summaries.get(run) or self.summary(run) or self._store.stand_in(run))
        for start in cooling:
            self._engine.restore_start(*start)
        for job in jobs.values():
            self._engine.restore(job)
        return damaged

    def summary(self, run: str) -> Summary | None:
        return next(iter(self._store.summaries([run])), None)

    def reopen(self, summary: Summary) -> str | None:
        """Load a run that has ended, or say why not."""
        if not (refusal := self._store.why_superseded(summary.info)):
            self.load(summary)
        return refusal

    def load_submitted(self, run: str) -> None:
        if (
            run not in self.infos
            and (summary := self.summary(run))
            and summary.header.ended is None
        ):
            self.load(summary)

    def load(self, summary: Summary) -> None:
        info, plugins, problem = summary.info, SHARED, summary.damage
        if info.plugins and self._private:
            try:
                plugins = load_own(info.plugins)
            except UsageError as error:
                problem = str(error)
        source = self._store.source(info.id)
        self._engine.load(info.spec, summary.header, summary.counts, source, plugins, problem)
        self.infos[info.id] = info
        context = RunContext(
            info.name,
            info.params,
            info.no_cache,
            info.resumes,
            info.shipment,
            info.project or info.id,
        )
        shipped = bool(info.shipment.snapshot)
        has_shipment = shipped or bool(info.shipment.requirements)
        self.codecs[info.id] = RunCodec(Raw(encode(context)), source.values, shipped, has_shipment)
        self.command_cursors[info.id] = summary.cursor

    def forget(self, run: str) -> RunInfo:
        del self.codecs[run], self.command_cursors[run]
        return self.infos.pop(run)
