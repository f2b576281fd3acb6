"""What waiting polls cost, and how quickly runs are found among very many."""

import os
import time
from collections.abc import Iterator
from itertools import chain

import psutil

from benchmarks.stack import Row, command_seconds, running
from dagdispatch import Graph
from dagdispatch.model.graph import Limits
from dagdispatch.model.records import Counts, Header, Record
from dagdispatch.model.states import TASK_STATES
from dagdispatch.state.channel import Call, pages, script
from dagdispatch.state.codec import encode
from dagdispatch.state.endings import remembering
from dagdispatch.state.index import index_fields
from dagdispatch.state.keys import Keys
from dagdispatch.state.past import KEPT_RUNS, KEPT_TASKS
from dagdispatch.state.stored import Origin, RunInfo
from tests.support.waiting import wait_until

POLLS = 10_000
RUNS = 100_000
QUERIES = (
    "runs elt --state failed",
    "runs -p region=nowhere",
    "runs elt --state success -p region=r7 --until 60d",
    "history elt",
    "history elt --since 90d",
)


def over_time() -> Iterator[Row]:
    yield from polls()
    yield from polls(commands=True)
    yield from many_runs()


def polls(period: float = 60, *, commands: bool = False) -> Iterator[Row]:
    """Over one whole period, in which each is asked once."""
    with running(2) as fleet:
        graph, asked = Graph(), fleet.folder / "asked"
        keys = (
            {"run": "printf x >> asked; exit 1"}
            if commands
            else {"call": not_yet, "args": ["asked"]}
        )
        for n in range(POLLS):
            graph = graph.add_node(f"p{n}", poll=period, timeout="1d", **keys)
        run = fleet.client.submit(graph)

        def all_wait() -> bool:
            return run.status().counts["pending"] == POLLS and size(asked) >= POLLS

        wait_until(all_wait, 2 * period)
        held = sum(run.status().counts[state] for state in ("queued", "running"))
        yield Row(f"slots held by {POLLS:,} waiting polls", str(held), "", "", "0", not held)
        leader = psutil.Process(fleet.leader().pid)
        before = sum(leader.cpu_times()[:2])
        while size(asked) < 2 * POLLS and not run.status().ended:
            time.sleep(0.5)
        percent = 100 * (sum(leader.cpu_times()[:2]) - before) / period
        kind = "commands" if commands else "calls"
        work = f"the dispatcher's use of a core, with {POLLS:,} {kind} polled every {period:g} s"
        yield Row(work, f"{percent:.1f}%", "", "", "under 5%", percent < 5)


def not_yet(log: str) -> bool:
    with open(log, "a") as file:
        file.write("x")
    return False


def size(path: os.PathLike[str]) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def many_runs() -> Iterator[Row]:
    """Running them would take minutes, so only what a run's end leaves to be read is stored."""
    with running(0) as fleet:
        session = fleet.client.session
        fleet.client.schedules.add(Graph("elt"), "* * * * *")
        last = int(time.time()) // 60 * 60
        for page in pages(range(RUNS)):
            session.channel.call(*(c for n in page for c in _ended(session.keys, n, last)))
        for query in QUERIES:
            taken = command_seconds(fleet, "-m", "dagdispatch", *query.split(), repeats=3)
            work = f"`{query}`, among {RUNS:,} runs"
            yield Row(work, f"{taken:.2f} s", "", "", "under 1 s", taken < 1)


def _ended(keys: Keys, n: int, last: int) -> Iterator[Call]:
    id, tick = f"{n:012x}", last - 60 * (RUNS - n)
    text = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(tick))
    params = {"tick": text, "region": f"r{n % 10}"}
    info = RunInfo(id, "elt", tick, Limits(), params, origin=Origin("elt", tick, text))
    header = Header("success" if n % 20_000 else "failed", started=tick, ended=tick + 9)
    counts = Counts(dict.fromkeys(TASK_STATES, 0))
    meta = {"info": encode(info), "header": encode(header), "counts": encode(counts)}
    lists = keys.inbox, keys.runs, keys.active, keys.expiry, keys.run_keys
    involved = *lists, keys.run(id).meta, keys.run(id).rows, keys.history("elt")
    fields = chain(*meta.items(), *index_fields(info).items())
    yield script("submit", [*involved, keys.index, keys.deadlines], id, 0, "", "", tick, 9, *fields)
    yield "SREM", keys.active, id
    tasks = range(KEPT_TASKS if n >= RUNS - KEPT_RUNS else 1)
    records = {f"t{t}": Record("success", 1, tick, tick + 1, tick + 2 + t % 7) for t in tasks}
    yield from remembering(keys, info, header, records)
