"""How much of each queue's backlog lacks only a slot: the part that more workers would help."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import inf

from dagdispatch.readiness.demand import MUTEX, PARALLEL
from dagdispatch.readiness.resource import UNIT
from dagdispatch.store.fleet import InFlight
from dagdispatch.store.runs import Summary


def startable(running: Iterable[Summary], flight: InFlight) -> Counter[str]:
    """Each queue is counted as if it got all that is free, so none is starved of workers.

    Tasks past the demands that a digest lists count in full.
    """
    free = {(each.kind, each.name): each.limit - each.used for each in flight.limits}
    jobs: Counter[str] = Counter()
    for ticket in flight.tickets.values():
        jobs[ticket.run] += 1
        free.update(((MUTEX, name), 0) for name in ticket.demand.mutexes)
    taken: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for summary in running:
        run = summary.info.id
        free[PARALLEL, run] = (summary.info.limits.max_parallel or inf) - jobs[run]
        counts.update(summary.digest.backlog)
        for waiting in summary.digest.waiting:
            queue, fitting = waiting.demand.queue, waiting.count
            amounts = (*waiting.demand.amounts(), (PARALLEL, run, 1))
            needs = {(kind, name): round(amount * UNIT) for kind, name, amount in amounts}
            for key, need in needs.items():
                room = free.get(key, 1 if key[0] == MUTEX else inf)
                if need and room < inf:
                    fitting = min(fitting, max(0, round(room * UNIT) - taken[queue][key]) // need)
            taken[queue].update({key: need * fitting for key, need in needs.items()})
            counts[queue] -= waiting.count - fitting
    return counts
