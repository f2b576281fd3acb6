"""Brings runs from the store into the engine, and lets go of them when they have ended."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import DecodeError, Raw

from dagdispatch.dispatcher.run_plugins import load_own
from dagdispatch.errors import UsageError
from dagdispatch.graph.dag import Graph
from dagdispatch.graph.task import Task
from dagdispatch.readiness import plugins
from dagdispatch.readiness.header import Header
from dagdispatch.readiness.jobs import Job
from dagdispatch.readiness.ordering import with_rank
from dagdispatch.readiness.resets import finish_reset
from dagdispatch.readiness.run import Chore, Run, pages
from dagdispatch.readiness.states import FAILED, RUNNING
from dagdispatch.store.fleet import read_in_flight
from dagdispatch.store.messages import RunContext, decode_row, encode
from dagdispatch.store.runs import Summary
from dagdispatch.store.stored import RunInfo

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

log = logging.getLogger("dagdispatch.dispatcher")


def _parse(row: bytes) -> Task:
    return decode_row(row).task


class Loader:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._engine = term.engine
        self.infos: dict[str, RunInfo] = {}
        self.contexts: dict[str, Raw] = {}
        self.command_cursors: dict[str, bytes] = {}
        self._children: dict[str, dict[str, Graph]] = {}

    def rebuild(self, active: Sequence[str]) -> None:
        """Count what is in flight at once; the runs' tasks follow, the small runs first."""
        engine, store = self._engine, self._term.store
        for summary in self._readable(active):
            self.load(summary)
        tickets, _, cooling = read_in_flight(store.channel, store.keys)
        for _, category, until in cooling:
            engine.admission.warm(category)
            engine.cool_at(category, until)
        for ticket in tickets.values():
            engine.restore(engine.runs[ticket.run], ticket)

    def load_submitted(self, run: str) -> None:
        if run not in self.infos:
            for summary in self._readable([run]):
                if summary.header.ended is None:
                    self.load(summary)

    def load(self, summary: Summary) -> None:
        info = summary.info
        run = Run(self._engine, info.spec, summary.header, _parse)
        self._engine.add(run)
        self.infos[run.id] = info
        context = RunContext(info.name, info.params, info.no_cache, info.resumes)
        self.contexts[run.id] = Raw(encode(context))
        self.command_cursors[run.id] = summary.cursor
        size = summary.counts.total
        self._term.chores.start(run, self._load_or_fail(run, summary), size)

    def unload(self, run: Run) -> None:
        del self.infos[run.id], self.contexts[run.id], self.command_cursors[run.id]
        self._children.pop(run.id, None)
        self._term.chores.start(run, run.dismantle())

    def children(self, run: Run) -> dict[str, Graph]:
        if run.id not in self._children:
            self._children[run.id] = self._term.runs.children(run.id)
        return self._children[run.id]

    def _readable(self, runs: Sequence[str]) -> list[Summary]:
        """One run that cannot be read must not stop every leader, and so every other run."""
        try:
            return self._term.runs.summaries(runs)
        except DecodeError as error:
            if len(runs) == 1:
                log.error("Leaving run %s aside, since it cannot be read: %s.", runs[0], error)
                return []
        return [summary for run in runs for summary in self._readable([run])]

    def _load_or_fail(self, run: Run, summary: Summary) -> Chore:
        try:
            yield from self._load(run, summary.info)
        except (DecodeError, LookupError, TypeError, AttributeError) as error:
            if run.share.in_flight:
                raise
            run.counts = summary.counts.states
            reason = f"its stored tasks cannot be read: {error!r}"
            run.set_header(Header(FAILED, FAILED, True, reason, ended=self._engine.now))
            self._engine.remove(run)

    def _load(self, run: Run, info: RunInfo) -> Chore:
        problem = self._load_plugins(run, info)
        add = run.add
        for page in self._term.runs.row_pages(run.id):
            for stored in page:
                row = decode_row(stored)
                add(Task.of(row.keys), row.position, row.rank, row.group, stored)
            yield
        yield from self._load_records(run)
        try:
            for name in info.filters:
                run.policies.plugins.filters[name]
            if info.sorter and info.sorter not in plugins.BUILT_IN_SORTERS:
                yield from _sort(run, info.sorter)
        except UsageError as error:
            problem = problem or str(error)
        yield from finish_reset(run)
        problem = problem or run.policies.problem
        if problem and run.header.ended is None:
            self._engine.stop(run, FAILED, problem, force=True)
        if run.share.in_flight:
            self._engine.stop_halted_jobs(run)

    def _load_records(self, run: Run) -> Chore:
        jobs: dict[str, Job] = {}
        if run.share.in_flight:
            jobs = {task: job for job in self._engine.jobs_of(run) for task in job.tasks}
        for records in self._term.runs.record_pages(run.id):
            for task, record in records.items():
                run.restore(task, record)
                if record.state == RUNNING:
                    jobs[task].worker, jobs[task].started = record.worker, record.started
                    node = run.nodes[task]
                    if "due" in node.notes:
                        self._engine.start_timeout(node, node.policy.task.ready_timeout or 0)
            yield

    def _load_plugins(self, run: Run, info: RunInfo) -> str | None:
        if info.plugins and self._term.dispatcher.private:
            try:
                run.policies.plugins = load_own(info.plugins)
            except UsageError as error:
                return str(error)
        return None


def _sort(run: Run, name: str) -> Chore:
    """Order the submitted tasks by a registered sorter's keys; its ties keep their order."""
    sorter, keyed = run.policies.plugins.sorters[name], []
    try:
        for page in pages(run.root.nodes):
            keyed += [(sorter(run.parse(node.row)), node.order, node) for node in page]
            yield
        keyed.sort()
    except Exception as error:
        raise UsageError(f'sorter "{name}" raised {error!r}') from error
    for rank, (_, order, node) in enumerate(keyed):
        node.order = with_rank(order, rank)
