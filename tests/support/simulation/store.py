"""What the server keeps, and the guards of its commit script."""

import json
from collections import Counter
from dataclasses import dataclass, field

from dagdispatch.graph.dag import Graph
from dagdispatch.readiness.header import Header, RunSpec
from dagdispatch.readiness.records import Record
from dagdispatch.store.messages import decode_row, encode
from dagdispatch.store.stored import decode_header, decode_record, decode_ticket

PENDING_RECORD = Record()


@dataclass(eq=False)
class StoredRun:
    spec: RunSpec
    graph: Graph
    header: Header = field(default_factory=Header)
    rows: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    tasks: dict = field(default_factory=dict)
    groups: dict = field(default_factory=dict)

    def add(self, stored):
        row = decode_row(stored)
        task = row.task
        self.rows[task.id], self.tasks[task.id], self.groups[task.id] = stored, task, row.group

    def drop(self, task):
        for table in (self.rows, self.records, self.results, self.tasks, self.groups):
            table.pop(task, None)

    def record(self, task):
        return self.records.get(task, PENDING_RECORD)

    def state(self, task):
        return self.record(task).state

    def notes(self, task):
        return self.record(task).notes or {}

    def result(self, task):
        return json.loads(self.results.get(task, "null")) if self.state(task) == "success" else None

    def members(self, group):
        return [task for task, owner in self.groups.items() if owner == group]

    def lineage(self, task):
        while task is not None:
            yield task
            task = self.groups[task]

    def needs(self, task):
        """Its dependencies within its own group."""
        group = self.groups[task]
        return [n for n in self.tasks[task].depends_on if self.groups.get(n, "") == group]

    def halts(self, task):
        cleans_up = any(self.tasks[each].finally_ for each in self.lineage(task))
        return bool(self.header.stopping) and (self.header.forced or not cleans_up)


class ModelStore:
    def __init__(self):
        self.runs, self.tickets, self.locks = {}, {}, {}
        self.stops, self.cooling, self.inbox = set(), [], []
        self.offers = {}
        """The attempt of each task of each job that a worker may claim."""
        self.fence = 0

    def commit(self, decisions, fence):
        self._check_guards(decisions)
        self.fence = fence
        for run, changes in decisions.runs.items():
            self._write_run(run, changes)
        self.stops.update(job.ticket.token for job in decisions.stops)
        for job in decisions.closed:
            del self.tickets[job.ticket.token]
            if job.stopping or job.inherited:
                self.stops.discard(job.ticket.token)
            for mutex in job.ticket.demand.mutexes:
                del self.locks[mutex]
        for token, job in (decisions.amended | decisions.opened).items():
            self.tickets[token] = decode_ticket(encode(job.ticket))
        for token, job in decisions.opened.items():
            self.locks |= dict.fromkeys(job.ticket.demand.mutexes, token)
            if not job.worker:
                self.offers[token] = {node.id: node.attempts + 1 for node in job.nodes()}
        self.cooling += decisions.cooling

    def _check_guards(self, decisions):
        for run, changes in decisions.runs.items():
            for task, state in changes.before.items():
                assert self.runs[run.id].state(task) == state, f"guard: {task} is not {state}"
        free = set()
        for job in decisions.closed:
            for mutex in job.ticket.demand.mutexes:
                assert self.locks.get(mutex) == job.ticket.token, f"guard: {mutex} is not its own"
                free.add(mutex)
        taken = Counter(m for job in decisions.opened.values() for m in job.ticket.demand.mutexes)
        for mutex, times in taken.items():
            assert times == 1, f"guard: {mutex} is granted twice"
            assert mutex in free or mutex not in self.locks, f"guard: {mutex} is held"

    def _write_run(self, run, changes):
        stored = self.runs[run.id]
        for row in changes.rows.values():
            stored.add(row)
        for task, record in changes.records.items():
            stored.records[task] = decode_record(encode(record))
        for task, result in changes.results.items():
            if result is None:
                stored.results.pop(task, None)
            else:
                stored.results[task] = result
        for task in changes.dropped:
            stored.drop(task)
        if changes.header:
            stored.header = decode_header(encode(run.header))
