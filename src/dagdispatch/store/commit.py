"""Turns the engine's decisions into one guarded write."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Raw

from dagdispatch.readiness.decisions import Decisions, RunChanges
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.header import Header
from dagdispatch.readiness.jobs import Job
from dagdispatch.readiness.records import Ticket
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import PAUSED
from dagdispatch.store import rq_format
from dagdispatch.store.channel import PAGE
from dagdispatch.store.keys import JOB_PREFIX, Keys
from dagdispatch.store.messages import Assignment, Reply, Step, encode
from dagdispatch.store.stored import GATE_CLOSED, GATE_STOPPING, Digest, LimitInForce

EVENT_ENTRIES: Final = 100_000
"""A run keeps the events of about this many commits, the latest."""
REPLY_SECONDS: Final = 600

Word = str | bytes | int | float


def _gate(header: Header) -> str:
    if header.state == PAUSED or header.forced:
        return GATE_CLOSED
    return GATE_STOPPING if header.stopping else ""


class Commit:
    """The guards and writes of one call to `lua/commit.lua`."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.guards: list[Word] = []
        self.writes: list[Word] = []

    def __bool__(self) -> bool:
        return bool(self.writes)

    def write(self, *call: Word) -> None:
        self.writes.append(len(call))
        self.writes += call

    def add_decisions(
        self, decisions: Decisions, contexts: Mapping[str, Raw], retention: float
    ) -> None:
        for run, changes in decisions.runs.items():
            self._add_run(run, changes, retention)
        if decisions.opened or decisions.closed:
            self._move_locks(decisions)
        for job in decisions.stops:
            if not job.tasks:  # It has ended already.
                continue
            self.write("SADD", self.keys.stops, job.ticket.token)
            if job.worker and job.ticket.demand.queue != EXTERNAL:
                self.write("RPUSH", self.keys.nudge(job.worker), "")
                self.write("EXPIRE", self.keys.nudge(job.worker), 60)
        if decisions.closed:
            self._write_paged("HDEL", self.keys.jobs, [j.ticket.token for j in decisions.closed])
            stopped = [j.ticket.token for j in decisions.closed if j.stopping or j.inherited]
            self._write_paged("SREM", self.keys.stops, stopped)
        for job in decisions.opened.values():
            self._open(job, contexts[job.run.id])
        for token, job in decisions.amended.items():
            self.write(
                "HSET", self.keys.jobs, token, encode(job.ticket._replace(tasks=[*job.tasks]))
            )
        for token, category, until in decisions.cooling:
            self.write("ZADD", self.keys.cooling, until, f"{token}:{category}")

    def add_reply(self, command: str, reply: Reply) -> None:
        self.write("XADD", self.keys.reply(command), "*", "r", encode(reply))
        self.write("EXPIRE", self.keys.reply(command), REPLY_SECONDS)

    def add_command_cursor(self, run: Run, cursor: bytes) -> None:
        """Note the last command applied to a run, and undo a gate that a refused one set."""
        self.write("HSET", self.keys.run(run.id).meta, "cursor", cursor, "gate", _gate(run.header))

    def add_digest(self, run: str, digest: Digest) -> None:
        self.write("HSET", self.keys.run(run).meta, "digest", encode(digest))

    def add_limits(self, limits: list[LimitInForce]) -> None:
        self.write("HSET", self.keys.meta, "limits", encode(limits))

    def stop_strays(self, tokens: Sequence[str]) -> None:
        self._write_paged("SADD", self.keys.stops, tokens)

    def accept_server(self, server_id: str, strays: Sequence[str] = ()) -> None:
        """Let workers claim from the server that has this id, now that `strays` have stopped."""
        self._write_paged("SREM", self.keys.stops, strays)
        self.write("HSET", self.keys.meta, "server", server_id)

    def trim(self, cursor: bytes, now: float) -> None:
        self.write("XTRIM", self.keys.inbox, "MINID", cursor)
        self.write("ZREMRANGEBYSCORE", self.keys.cooling, "-inf", now)

    def forget_queue(self, queue: str) -> None:
        """Take a local run's queue off RQ's list."""
        self.write("SREM", self.keys.rq_queues, self.keys.rq_queue(queue))
        self.write("DEL", self.keys.wake(queue), self.keys.offers(queue))

    def _add_run(self, run: Run, changes: RunChanges, retention: float) -> None:
        keys = self.keys.run(run.id)
        by_state: defaultdict[str, list[str]] = defaultdict(list)
        for task, state in changes.before.items():
            by_state[state].append(task)
        for state, tasks in by_state.items():
            self._guard("states", keys.records, state, tasks)
        if changes.rows:
            self._write_paged("HSET", keys.rows, [w for row in changes.rows.items() for w in row])
        words: list[Word] = []
        for task, record in changes.records.items():
            words += task, encode(record)
        self._write_paged("HSET", keys.records, words)
        for task, result in changes.results.items():
            if result is None:
                self.write("HDEL", keys.results, task)
            else:
                self.write("HSET", keys.results, task, result)
        for key in (keys.rows, keys.records, keys.results) if changes.dropped else ():
            self._write_paged("HDEL", key, changes.dropped)
        if changes.events:
            self.write(
                "XADD", keys.events, "MAXLEN", "~", EVENT_ENTRIES, "*", "e", encode(changes.events)
            )
        self.write("HSET", keys.meta, "counts", encode(run.tally()))
        if changes.header:
            self._add_header(run, retention)

    def _add_header(self, run: Run, retention: float) -> None:
        keys, header = self.keys.run(run.id), run.header
        self.write("HSET", keys.meta, "header", encode(header), "gate", _gate(header))
        if header.ended is None:
            self.write("SADD", self.keys.active, run.id)
            self.write("ZREM", self.keys.expiry, run.id)
        else:
            self.write("SREM", self.keys.active, run.id)
            self.write("ZADD", self.keys.expiry, header.ended + retention, run.id)
            self.write("XADD", keys.endings, "MAXLEN", 1, "*", "state", header.state)

    def _move_locks(self, decisions: Decisions) -> None:
        freed: set[str] = set()
        for job in decisions.closed:
            if mutexes := job.ticket.demand.mutexes:
                self._guard("locks", self.keys.locks, job.ticket.token, mutexes)
                self._write_paged("HDEL", self.keys.locks, mutexes)
                freed.update(mutexes)
        taken: set[str] = set()
        for token, job in decisions.opened.items():
            if mutexes := job.ticket.demand.mutexes:
                if twice := taken.intersection(mutexes):
                    # No lock is held by this, so the commit is refused whole.
                    self._guard("locks", self.keys.locks, "granted twice", sorted(twice))
                taken.update(mutexes)
                self._guard("locks", self.keys.locks, "", [m for m in mutexes if m not in freed])
                self._write_paged("HSET", self.keys.locks, [w for m in mutexes for w in (m, token)])

    def _open(self, job: Job, context: Raw) -> None:
        keys, ticket = self.keys, job.ticket
        self.write("HSET", keys.jobs, ticket.token, encode(ticket))
        if job.worker:
            return
        queue, nodes = ticket.demand.queue, job.nodes()
        steps = [
            Step(
                node.id,
                node.attempts + 1,
                node.policy.task.timeout,
                node.plain_inputs,
                Raw(node.row),
            )
            for node in nodes
        ]
        kind = "quick" if ticket.quick else "cleanup" if nodes[0].cleans_up else "plain"
        assignment = encode(_assignment(ticket, job.grant.guarded, context, steps))
        run_key = keys.run(ticket.run).meta
        self.write(*rq_format.job_call(keys, ticket.token, queue, run_key, kind, assignment))
        job_id = JOB_PREFIX + ticket.token
        self.write("RPUSH", keys.rq_queue(queue), job_id)
        self.write("RPUSH", keys.offers(queue), job_id)
        self.write("RPUSH", keys.wake(queue), "")

    def _guard(self, kind: str, key: str, expected: str, fields: Sequence[str]) -> None:
        for at in range(0, len(fields), PAGE):
            page = fields[at : at + PAGE]
            self.guards += len(page) + 3, kind, key, expected
            self.guards += page

    def _write_paged(self, command: str, key: str, words: Sequence[Word]) -> None:
        # Lua's `unpack` takes fewer than 8,000 values.
        for at in range(0, len(words), 2 * PAGE):
            page = words[at : at + 2 * PAGE]
            self.writes += len(page) + 2, command, key
            self.writes += page


def _assignment(ticket: Ticket, guarded: bool, context: Raw, steps: list[Step]) -> Assignment:
    return Assignment(ticket.token, ticket.run, ticket.quick, guarded, ticket.fence, context, steps)
