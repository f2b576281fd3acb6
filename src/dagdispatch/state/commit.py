"""One turn's writes, as the guards and commands of one call to `lua/commit.lua`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Final, Literal, NamedTuple

from msgspec import Raw

from dagdispatch.engine.changes import Changes, NewJob, RunChanges
from dagdispatch.model.records import Digest, Header, Job, LimitInForce
from dagdispatch.model.states import PAUSED
from dagdispatch.state.channel import PAGE, Call, pages, script
from dagdispatch.state.codec import SharedValues, encode, encode_record
from dagdispatch.state.keys import Keys
from dagdispatch.state.messages import Reply
from dagdispatch.state.rq import JOB_PREFIX, RQFailure
from dagdispatch.state.stored import GATE_CLOSED, GATE_STOPPING
from dagdispatch.state.submit import delete_call
from dagdispatch.state.worker_link import dismiss_call

EVENT_ENTRIES: Final = 100_000
"""A run keeps the events of about this many commits, the latest."""
REPLY_SECONDS: Final = 600

_JOB: Final = itemgetter(0)
Word = str | bytes | int | float


def _gate(header: Header) -> str:
    if header.state == PAUSED or header.forced:
        return GATE_CLOSED
    return GATE_STOPPING if header.stopping else ""


def flat(calls: Iterable[Call]) -> list[Word]:
    """Each call's length and then its words, as the scripts that make calls take them."""
    return [word for call in calls for word in (len(call), *call)]


class RunCodec(NamedTuple):
    """What it takes to write one run's tasks and jobs."""

    context: Raw
    values: SharedValues
    shipped: bool = False
    has_shipment: bool = False
    """See `JobPayload`."""


class Commit:
    def __init__(self, keys: Keys, epoch: str) -> None:
        self.keys = keys
        self._epoch = epoch
        self.guards: list[Word] = []
        self.writes: list[Word] = []
        self.hidden: Collection[str] = ()
        """Queues whose jobs are kept off RQ's list, since no bare worker there can run them."""
        self.scripts: list[Call] = []
        """Sent ahead of the commit. Each checks the leader's epoch itself, if it needs to."""

    def write(self, *call: Word) -> None:
        self.writes.append(len(call))
        self.writes += call

    def add_changes(
        self, changes: Changes, codecs: Mapping[str, RunCodec], retention: float
    ) -> None:
        keys = self.keys
        for run, each in changes.runs.items():
            if each.rows and (values := codecs[run].values.unstored):
                self._write_paged(
                    "HSET", keys.run(run).definitions, [w for v in values.items() for w in v]
                )
                values.clear()
            self._add_run(run, each, retention)
        for job in (*changes.closed, *map(_JOB, changes.opened)):
            if job.demand.mutexes:
                self._move_locks(changes)
                break
        for token, worker in changes.stops.items():
            self.write("SADD", keys.stops, token)
            if worker:
                self.write("RPUSH", keys.nudge(worker), "")
                self.write("EXPIRE", keys.nudge(worker), 60)
        if changes.closed:
            self._write_paged("HDEL", keys.jobs, [job.token for job in changes.closed])
            self._write_paged("SREM", keys.stops, changes.stopped)
        for new in changes.opened:
            self._open(new, codecs[new.job.run])
        for token, job in changes.amended.items():
            self.write("HSET", keys.jobs, token, encode(job))
        if changes.cooling:
            starts = ((until, f"{token}:{category}") for token, category, until in changes.cooling)
            self._write_paged("ZADD", keys.cooling, [word for each in starts for word in each])
        for job in changes.recalled:
            self.withdraw(job)

    def add_reply(self, command: str, reply: Reply) -> None:
        self.write("XADD", self.keys.reply(command), "*", "r", encode(reply))
        self.write("EXPIRE", self.keys.reply(command), REPLY_SECONDS)

    def add_command_cursor(self, run: str, header: Header, cursor: bytes) -> None:
        """Note the last command applied to a run, and undo a gate that a refused one set."""
        self._guard("fields", self.keys.run(run).meta, "", ["header"])  # It may have been deleted.
        self.write("HSET", self.keys.run(run).meta, "cursor", cursor, "gate", _gate(header))

    def amend_header(self, run: str, header: Header) -> None:
        """Change the header of a run that has ended, and that the engine does not have."""
        self._guard("fields", self.keys.run(run).meta, "", ["header"])
        self.write("HSET", self.keys.run(run).meta, "header", encode(header))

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

    def untie(self, run: str) -> None:
        self.write("ZREM", self.keys.ties, run)

    def forget_queue(self, queue: str) -> None:
        """Take a local run's queue off RQ's list."""
        self.write("SREM", self.keys.rq.queues, self.keys.rq.queue(queue))
        self.write("DEL", self.keys.wake(queue), self.keys.claimable(queue))

    def withdraw(self, job: Job, how: Literal["any", "stray", "quiet"] = "any") -> None:
        keys, token = self.keys, job.token
        involved = [keys.meta, keys.inbox, keys.rq.job(token), *keys.lists(job.queue)]
        self.scripts.append(
            script("withdraw", involved, self._epoch, token, JOB_PREFIX + token, how)
        )

    def confirm(self, worker: str, tokens: Sequence[str]) -> None:
        involved = [self.keys.meta, self.keys.inbox, self.keys.held(worker)]
        self.scripts.append(script("confirm", involved, self._epoch, *tokens))

    def dismiss(self, worker: str, queues: Sequence[str], lease: float) -> None:
        """Remove a worker and hand back its jobs, if its lease has ended by then."""
        self.scripts.append(dismiss_call(self.keys, worker, queues, self._epoch, lease))

    def note_failure(self, failure: RQFailure, pid: int | None, now: float) -> None:
        """Clear one of our jobs from RQ's failed ones, and note why that worker cannot run them."""
        for call in self.keys.rq.forget_failure(failure):
            self.write(*call)
        if failure.cause and pid is not None:
            self.write(
                "SET",
                self.keys.unfit(failure.worker),
                encode((now, pid, failure.cause)),
                "EX",
                86400,
            )

    def drop_job(self, token: str, mutexes: Sequence[str]) -> None:
        """Remove a job that cannot be read, once it has had the time to stop."""
        self.write("SREM", self.keys.stops, token)
        self.write("HDEL", self.keys.jobs, token)
        self._write_paged("HDEL", self.keys.locks, mutexes)

    def set_expiry(self, run: str, when: float) -> None:
        """Set when a run that has ended is deleted."""
        self.write("ZADD", self.keys.expiry, "XX", when, run)

    def note_retention(self, seconds: float) -> None:
        """Record the retention by which all runs expire. 0 says that some may follow another."""
        self.write("HSET", self.keys.meta, "retention", seconds)

    def delete_run(self, run: str) -> None:
        self.scripts.append(delete_call(self.keys, run, "due"))

    def _add_run(self, run: str, changes: RunChanges, retention: float) -> None:
        keys = self.keys.run(run)
        by_state: defaultdict[str, list[str]] = defaultdict(list)
        for task, state in changes.before.items():
            by_state[state].append(task)
        for state, tasks in by_state.items():
            self._guard("states", keys.records, state, tasks)
        if changes.rows:
            self._write_paged("HSET", keys.rows, [w for row in changes.rows.items() for w in row])
        if changes.layers:
            layers = [w for id, layer in changes.layers.items() for w in (id, encode(layer))]
            self._write_paged("HSET", keys.layers, layers)
        words: list[Word] = []
        last, text = None, b""
        for task, record in changes.records.items():
            if record is not last:
                last, text = record, encode_record(record)
            words += task, text
        self._write_paged("HSET", keys.records, words)
        if results := changes.results.items():
            self._write_paged("HDEL", keys.results, [t for t, text in results if text is None])
            given = [word for t, text in results if text is not None for word in (t, text)]
            self._write_paged("HSET", keys.results, given)
        for key in (keys.rows, keys.records, keys.results) if changes.dropped else ():
            self._write_paged("HDEL", key, changes.dropped)
        if changes.events:
            events = encode(changes.events)
            self.write("XADD", keys.events, "MAXLEN", "~", EVENT_ENTRIES, "*", "e", events)
        self.write("HSET", keys.meta, "counts", encode(changes.counts))
        if header := changes.header:
            self.write("HSET", keys.meta, "header", encode(header), "gate", _gate(header))
            if header.ended is None:
                self.write("SADD", self.keys.active, run)
                self.write("ZREM", self.keys.expiry, run)
            else:
                self.write("SREM", self.keys.active, run)
                self.write("ZADD", self.keys.expiry, header.ended + retention, run)
                self.write("XADD", keys.endings, "MAXLEN", 1, "*", "state", header.state)

    def _move_locks(self, changes: Changes) -> None:
        locks, freed, taken = self.keys.locks, set[str](), set[str]()
        for job in changes.closed:
            if mutexes := job.demand.mutexes:
                self._guard("locks", locks, job.token, mutexes)
                self._write_paged("HDEL", locks, mutexes)
                freed.update(mutexes)
        for job in map(_JOB, changes.opened):
            if mutexes := job.demand.mutexes:
                if twice := taken.intersection(mutexes):
                    # No job has this token, so the commit is refused whole.
                    self._guard("locks", locks, "granted twice", sorted(twice))
                taken.update(mutexes)
                self._guard("locks", locks, "", [m for m in mutexes if m not in freed])
                self._write_paged("HSET", locks, [w for m in mutexes for w in (m, job.token)])

    def _open(self, new: NewJob, codec: RunCodec) -> None:
        keys, job = self.keys, new.job
        self.write("HSET", keys.jobs, job.token, encode(job))
        if not new.attempts:
            return
        # The fields of `Attempt` and `JobPayload`, as tuples because those are quicker to make.
        whole, queue = codec.values.whole if codec.values else bytes, job.queue
        attempts = [
            (task, n, timeout, plain, Raw(whole(row)), basis, small, ended, place)
            for place, (task, n, timeout, plain, row, basis, small, ended) in enumerate(
                new.attempts
            )
        ]
        rate = (job.demand.category, job.period) if job.period else None
        head = job.token, job.run, job.quick, new.guarded, job.fence, codec.context
        payload = encode((
            *head, attempts, job.issued, rate, new.views, new.cleans_up, new.upstream, new.fresh,
            job.placement and job.placement.devices, new.seconds, codec.has_shipment,
        ))  # fmt: skip
        kind = "quick" if job.quick else "cleanup" if new.cleans_up else "plain"
        listed = not job.placement and queue not in self.hidden
        for call in keys.rq.enqueue(
            job.token, queue, keys.run(job.run).meta, kind, payload, listed=listed
        ):
            self.write(*call)
        if codec.shipped:
            self.write("HSET", keys.rq.job(job.token), "shipped", 1)
        self.write("RPUSH", keys.claimable(queue), JOB_PREFIX + job.token)
        self.write("RPUSH", keys.wake(queue), "")

    def _guard(self, kind: str, key: str, expected: str, fields: Sequence[str]) -> None:
        for page in pages(fields):
            self.guards += len(page) + 3, kind, key, expected
            self.guards += page

    def _write_paged(self, command: str, key: str, words: Sequence[Word]) -> None:
        # Lua's `unpack` takes fewer than 8,000 values.
        for page in pages(words, 2 * PAGE):
            self.writes += len(page) + 2, command, key
            self.writes += page
