"""A namespace's metrics. They are read from Redis, so every process gives the same."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from math import inf
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from dagdispatch.admission.limits import UNIT
from dagdispatch.errors import DagDispatchError
from dagdispatch.model.demand import BUDGET, CAP, EXTERNAL, MUTEX, PARALLEL, RATE
from dagdispatch.model.offers import size_of
from dagdispatch.model.states import PAUSED, RUN_ENDED, RUNNING, TASK_STATES
from dagdispatch.queries.offers import Offers, held_by
from dagdispatch.session import Session
from dagdispatch.state.fleet import Fleet, InFlight, read_in_flight, read_lost
from dagdispatch.state.metrics import BUCKETS, Totals, read_totals
from dagdispatch.state.runs import Summary
from dagdispatch.state.schedules import Schedule, Schedules

RECENT_RUNS: Final = 200
LABELS: Final = 200
MOST_SCHEDULES: Final = 1000
OTHER: Final = ",other"
"""Stands for the queues past `LABELS`. A real queue's name has no comma."""


class StoreCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session

    def collect(self) -> list[Metric]:
        """Without the server there is only `server_up`: a backlog of 0 would shrink the pools."""
        try:
            metrics = list(self._read())
        except DagDispatchError:
            metrics = []
        return [_gauge("server_up", "Whether this scrape reached Redis.", bool(metrics)), *metrics]

    def _read(self) -> Iterator[Metric]:
        session = self._session
        fleet, runs = session.fleet(), session.runs
        flight = read_in_flight(session.channel, session.keys)
        totals = read_totals(session.channel, session.keys)
        summaries = runs.summaries(list({*runs.active(), *runs.latest(RECENT_RUNS)}))
        yield _gauge("leader_present", "Whether a dispatcher leads.", fleet.leader is not None)
        yield _gauge("workers", "Workers that are up.", len(fleet.workers))
        lost = read_lost(session.channel, session.keys, fleet)
        yield _gauge("workers_lost", "Workers that were lost in the last hour.", len(lost))
        yield from _states(summaries)
        yield from _queues(summaries, fleet, flight, totals)
        yield from _limits(fleet, flight)
        yield from _resources(summaries, fleet, flight)
        yield from _storage(session, fleet)
        yield from _schedules(Schedules(session.keys, session.channel).all())
        yield from _counters(totals)
        yield _histogram("wait", "From a task being ready until it started.", totals)
        yield _histogram("run", "How long a task ran.", totals)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"dagdispatch_{name}", text, value)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"dagdispatch_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _states(summaries: list[Summary]) -> Iterator[Metric]:
    tasks = Counter(dict.fromkeys(TASK_STATES, 0))
    runs = Counter(dict.fromkeys((RUNNING, PAUSED, *sorted(RUN_ENDED)), 0))
    for summary in summaries:
        tasks.update(summary.counts.states)
        runs[summary.header.state] += 1
    scope = f"unfinished runs and the latest {RECENT_RUNS}"
    yield _gauges("tasks", f"Tasks of {scope}.", "state", tasks)
    yield _gauges("runs", f"The {scope}.", "state", runs)
    late = sum(each.late and each.header.ended is None for each in summaries)
    yield _gauge("runs_late", "Unfinished runs that are past their deadlines.", late)


def _queues(
    summaries: list[Summary], fleet: Fleet, flight: InFlight, totals: Totals
) -> Iterator[Metric]:
    backlog: Counter[str] = Counter()
    running = [summary for summary in summaries if summary.header.state == RUNNING]
    for summary in running:
        backlog.update(summary.digest.backlog)
    in_flight = flight.tasks_by_queue()
    slots = fleet.slots()
    # Past the bound, queues with workers or work keep their names before idle ones do.
    names = dict.fromkeys(("default", *sorted(slots), *sorted(backlog + in_flight), *totals.queues))
    names.pop(EXTERNAL, None)
    named, rest = list(names)[:LABELS], list(names)[LABELS:]
    for name, text, counts in (
        ("backlog", "Ready tasks that have no slot yet.", backlog),
        ("startable", "Ready tasks that lack nothing but a slot.", startable(running, flight)),
        ("in_flight", "Tasks that are queued or running.", in_flight),
        ("slots", "Slots of the workers that serve the queue.", slots),
    ):
        values = {queue: counts[queue] for queue in named}
        if rest:
            values[OTHER] = sum(counts[queue] for queue in rest)
        yield _gauges(f"queue_{name}", text, "queue", values)


def _limits(fleet: Fleet, flight: InFlight) -> Iterator[Metric]:
    found = {key: (limit, 0.0) for key, limit in fleet.ceilings.items()}
    for each in flight.limits:
        if each.kind in (CAP, BUDGET, RATE):
            found[each.kind, each.name] = each.limit, each.used
    labels = ["kind", "name"]
    limits = GaugeMetricFamily("dagdispatch_limit", "A cap, budget or rate.", labels=labels)
    uses = GaugeMetricFamily("dagdispatch_limit_used", "How much of it is taken.", labels=labels)
    for key, (limit, used) in list(found.items())[:LABELS]:
        limits.add_metric(key, limit)
        uses.add_metric(key, used)
    yield from (limits, uses)


def _resources(summaries: list[Summary], fleet: Fleet, flight: InFlight) -> Iterator[Metric]:
    offered, wanted, unmet = Counter[tuple[str, ...]](), Counter[tuple[str, ...]](), Counter[str]()
    for room in fleet.rooms().values():
        offered.update(
            {(q, n): size_of(each) for q in room.queues for n, each in room.offer.items()}
        )
    held = Counter[tuple[str, ...]](dict.fromkeys(offered, 0))
    for job in flight.jobs.values():
        held.update({(job.demand.queue, name): each for name, each in held_by([job]).items()})
    can_meet = cache(Offers(fleet, flight, Counter).can_meet)
    for summary in summaries:
        for demand, tasks, _ in summary.digest.waiting if summary.header.state == RUNNING else ():
            wanted.update({(demand.queue, name): tasks * each for name, each in demand.requests})
            unmet[demand.queue] += tasks * bool(demand.requests and not can_meet(demand))
    for name, text, amounts in (
        ("offered", "What the queue's workers offer.", offered),
        ("held", "What its tasks in flight hold of that.", held),
        ("wanted", "What its ready tasks request.", dict.fromkeys(offered, 0) | wanted),
    ):
        family = GaugeMetricFamily(
            f"dagdispatch_resource_{name}", text, labels=["queue", "resource"]
        )
        for key, amount in sorted(amounts.items())[:LABELS]:
            family.add_metric(key, amount)
        yield family
    listed = {"default": 0} | dict(unmet.most_common(LABELS))
    yield _gauges(
        "queue_unplaceable", "Ready tasks that no worker is large enough for.", "queue", listed
    )


def _storage(session: Session, fleet: Fleet) -> Iterator[Metric]:
    storage = session.storage
    account, cut_off = storage.ledger.account(), [w for w in fleet.workers.values() if w.no_storage]
    yield _gauge("storage_bytes", "Bytes that runs, schedules and the cache name.", account.used)
    yield _gauge("storage_limit_bytes", "Their budget, or 0.", storage.budget(account))
    yield _gauge("storage_blobs", "How many blobs those are.", storage.ledger.count())
    yield _gauge("workers_without_storage", "Workers that cannot reach storage.", len(cut_off))


def _schedules(schedules: list[Schedule]) -> Iterator[Metric]:
    listed = schedules[:MOST_SCHEDULES]
    for name, text, values in (
        (
            "next_tick_timestamp_seconds",
            "The next tick that has yet to be dealt with, unless it is paused.",
            {each.name: each.next for each in listed if each.cron and not each.paused},
        ),
        (
            "last_success_timestamp_seconds",
            "When a run last succeeded, apart from backfills.",
            {each.name: each.last_success for each in listed if each.last_success},
        ),
        ("queued", "Ticks that have yet to start.", {each.name: len(each.owed) for each in listed}),
    ):
        yield _gauges(f"schedule_{name}", text, "schedule", values)
    text = "Ticks that got no run, apart from those of a pause."
    missed = CounterMetricFamily("dagdispatch_schedule_missed_ticks", text, labels=["schedule"])
    for each in listed:
        missed.add_metric([each.name], each.left_out)
    yield missed


def _counters(totals: Totals) -> Iterator[Metric]:
    lost = "Workers whose lease ran out."
    yield CounterMetricFamily("dagdispatch_lost_workers", lost, totals.lost_workers)
    ended = CounterMetricFamily("dagdispatch_runs_ended", "Runs that ended.", labels=["state"])
    for state in sorted(RUN_ENDED):
        ended.add_metric([state], totals.sums.get(f"ended:{state}", 0))
    yield ended


def _histogram(name: str, text: str, totals: Totals) -> Metric:
    buckets = [(floatToGoString(le), totals.sums.get(f"{name}:{le}", 0)) for le in BUCKETS]
    total = totals.sums.get(f"{name}:sum", 0)
    return HistogramMetricFamily(f"dagdispatch_task_{name}_seconds", text, buckets, total)


def startable(running: Iterable[Summary], flight: InFlight) -> Counter[str]:
    """By queue, how many ready tasks lack nothing but a slot.

    Each queue is counted as if it got all of every free limit, so that none is starved of workers.
    Tasks past the demands that a digest lists count in full.
    """
    free = {(each.kind, each.name): each.limit - each.used for each in flight.limits}
    jobs: Counter[str] = Counter()
    for job in flight.jobs.values():
        jobs[job.run] += 1
        free.update(((MUTEX, name), 0) for name in job.demand.mutexes)
    taken: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for summary in running:
        run = summary.info.id
        free[PARALLEL, run] = (summary.info.limits.max_parallel or inf) - jobs[run]
        counts.update(summary.digest.backlog)
        for waiting in summary.digest.waiting:
            queue, fitting = waiting.demand.queue, waiting.tasks
            amounts = (*waiting.demand.amounts(), (PARALLEL, run, 1))
            needs = {(kind, name): round(amount * UNIT) for kind, name, amount in amounts}
            for key, need in needs.items():
                room = free.get(key, 1 if key[0] == MUTEX else inf)
                if need and room < inf:
                    fitting = min(fitting, max(0, round(room * UNIT) - taken[queue][key]) // need)
            taken[queue].update({key: need * fitting for key, need in needs.items()})
            counts[queue] -= waiting.tasks - fitting
    return counts
