"""A server in memory: what the leader reads, and the guards of the commit script."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from dagdispatch.model.expansion import Child
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Counts, Digest, Header, Record, Row, RunSpec
from dagdispatch.state.codec import (
    SharedValues,
    decode_record,
    decode_row,
    encode,
    encode_record,
    encode_row,
)
from dagdispatch.state.commit import Commit
from dagdispatch.state.fleet import Fleet, InFlight, MemoryUse
from dagdispatch.state.keys import Keys
from dagdispatch.state.leadership import Entry, Handover
from dagdispatch.state.messages import Returned, decode_message
from dagdispatch.state.runs import Summary
from dagdispatch.state.stored import RunInfo, WorkerInfo, decode_header, decode_job, stream_position

PENDING_RECORD = Record()


@dataclass(eq=False)
class StoredRun:
    """It is also the engine's `Source`."""

    spec: RunSpec
    graph: Graph
    header: Header = field(default_factory=Header)
    rows: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    tasks: dict = field(default_factory=dict)
    groups: dict = field(default_factory=dict)
    cursor: bytes = b"0-0"
    values: SharedValues = field(default_factory=SharedValues)

    decode, encode, size = map(staticmethod, (decode_row, encode_row, len))

    @classmethod
    def of(cls, spec, graph, ranks):
        run = cls(spec, graph)
        for position, task in enumerate(graph.tasks.values()):
            run.add(encode_row(Row(task, position, ranks[position])))
        return run

    def row_pages(self):
        rows = sorted(self.rows.values(), key=lambda row: row[::-1])
        return rows[::2], rows[1::2]

    def record_pages(self):
        return [dict(self.records)]

    def child(self, key):
        return Child.of(self.graph.settings.children[key])

    def summary(self):
        spec = self.spec
        info = RunInfo(spec.id, "graph", 1.0, spec.limits, fail_fast=spec.fail_fast)
        return Summary(info, self.header, Counts({"all": len(self.rows)}), Digest(), self.cursor)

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
        return self.record(task).notes

    def result(self, task):
        if task.endswith(("1", "4")):
            yield  # As for the many members of a group.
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


class ModelCommit(Commit):
    """Remembers what the model acts on. The rest is encoded as usual, and dropped."""

    def __init__(self, store):
        super().__init__(store.keys, "epoch")
        self.store, self.changes, self.before, self.after = store, None, [], []

    def add_changes(self, changes, contexts, retention):
        self.changes = changes
        super().add_changes(changes, contexts, retention)

    def add_reply(self, command, reply):
        self.after.append(partial(self.store.claims.extend, reply.claims))

    def add_command_cursor(self, run, header, cursor):
        self.after.append(partial(setattr, self.store.runs[run], "cursor", cursor))

    def withdraw(self, job, how="any"):
        if how != "stray":
            self.before.append(partial(self.store.withdraw, job.token))


class ModelStore:
    """It stands for `Leadership`."""

    server_id, keys = "server", Keys("default")

    def __init__(self, world):
        self.world = world
        self.runs, self.jobs, self.locks = {}, {}, {}
        self.stops, self.cooling, self.inbox, self.claims = set(), [], [], []
        self.offers = {}
        """The attempt of each task of each job that a worker may claim."""
        self.fence, self.cursor, self.sent = 0, b"0-0", 0

    def tell(self, message):
        self.sent += 1
        id = b"%d-%d" % (round(self.world.now * 1000), self.sent)
        self.inbox.append(Entry(id, decode_message(encode(message))))

    def withdraw(self, token):
        if self.offers.pop(token, None):
            self.tell(Returned(token))

    def handover(self):
        active = [name for name, run in self.runs.items() if run.header.ended is None]
        return Handover(self.cursor, self.fence, self.server_id, active)

    def fleet(self):
        workers = {q: WorkerInfo("host", 1, [q], n) for q, n in self.world.workers.slots.items()}
        return Fleet(self.world.now, None, workers, {}, {}, False)

    def in_flight(self):
        return InFlight(
            dict(self.jobs), [], [each for each in self.cooling if each[2] > self.world.now]
        )

    def summaries(self, runs):
        return [self.runs[run].summary() for run in runs]

    def why_superseded(self, info):
        return None

    def source(self, run):
        return self.runs[run]

    def records(self, run, tasks):
        return [*map(self.runs[run].record, tasks)]

    def memory(self):
        return MemoryUse(0, 0)

    def expired(self, now):
        return []

    def retention(self):
        return None

    def endings(self):
        return iter(())

    def begin(self):
        return ModelCommit(self)

    def renew(self, commit):
        pass

    def keep_pace(self, chain):
        pass

    def seal(self, commit, cursor, fence):
        return [(commit, cursor, fence)]

    def exchange(self, sealed, after, wait):
        for commit, self.cursor, self.fence in sealed:
            for action in (*commit.before, partial(self._apply, commit.changes), *commit.after):
                action()
        self.inbox = self.since(self.cursor)
        return self.since(after)

    def since(self, cursor):
        position = stream_position(cursor)
        return [entry for entry in self.inbox if stream_position(entry.id) > position]

    def _apply(self, changes):
        self.world.judge.before_commit(changes)
        self._check_guards(changes)
        for run, each in changes.runs.items():
            self._write_run(self.runs[run], each)
        self.stops = self.stops.union(changes.stops).difference(changes.stopped)
        for job in changes.closed:
            del self.jobs[job.token]
            for mutex in job.demand.mutexes:
                del self.locks[mutex]
        for job in (*changes.amended.values(), *(new.job for new in changes.opened)):
            self.jobs[job.token] = decode_job(encode(job))
        for job, attempts, *_ in changes.opened:
            self.locks |= dict.fromkeys(job.demand.mutexes, job.token)
            if attempts:
                self.offers[job.token] = {task: number for task, number, *_ in attempts}
        self.cooling += changes.cooling
        self.world.judge.after_commit(changes, self.world.now)

    def _check_guards(self, changes):
        for run, each in changes.runs.items():
            for task, state in each.before.items():
                assert self.runs[run].state(task) == state, f"guard: {task} is not {state}"
        free = set()
        for job in changes.closed:
            for mutex in job.demand.mutexes:
                assert self.locks.get(mutex) == job.token, f"guard: {mutex} is not its own"
                free.add(mutex)
        taken = Counter(mutex for new in changes.opened for mutex in new.job.demand.mutexes)
        for mutex, times in taken.items():
            assert times == 1, f"guard: {mutex} is granted twice"
            assert mutex in free or mutex not in self.locks, f"guard: {mutex} is held"

    @staticmethod
    def _write_run(stored, changes):
        for row in changes.rows.values():
            stored.add(row)
        for task, record in changes.records.items():
            stored.records[task] = decode_record(encode_record(record))
        for task, result in changes.results.items():
            if result is None:
                stored.results.pop(task, None)
            else:
                stored.results[task] = result
        for task in changes.dropped:
            stored.drop(task)
        if changes.header:
            stored.header = decode_header(encode(changes.header))
