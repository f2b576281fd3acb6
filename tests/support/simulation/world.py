"""One history: runs, workers, operators and faults, all drawn from a seed."""

import json
from collections import deque
from math import inf
from random import Random

from dagdispatch.dispatcher import questions
from dagdispatch.readiness import engine, run
from dagdispatch.readiness.header import RunSpec
from dagdispatch.readiness.steering import MARKS
from dagdispatch.store.messages import encode
from tests.support.simulation.graphs import random_graph
from tests.support.simulation.judge import Judge
from tests.support.simulation.leader import FROM_WORKERS, Leader
from tests.support.simulation.store import ModelStore, StoredRun
from tests.support.simulation.workers import Workers

MOST_TURNS = 3000


def shrink_pages(monkeypatch, page, moves):
    """So that small graphs take the paths of huge ones. No slice ends by the real clock."""
    for module in (run, engine, questions):
        monkeypatch.setattr(module, "PAGE", page)
    for module in (engine, questions):
        monkeypatch.setattr(module, "MOVES", moves)
    monkeypatch.setattr(questions, "SLICE", inf)


class World:
    def __init__(self, seed, luck=None):
        """`luck` decides how each attempt ends, and `seed` all else."""
        self.rng = rng = Random(seed)
        self.luck = seed if luck is None else luck
        self.now, self.mishaps, self.steering = 1.0, 0.0, 0.0
        self.tiny = rng.random() < 0.6
        self.store = ModelStore()
        self.judge = Judge(self.store)
        self.workers = Workers(self)
        self.leader = Leader(self.store, rng, self.now)
        self.claims, self.sent = [], deque(maxlen=30)

    def submit(self, graph, *, fail_fast=False):
        name = f"run{len(self.store.runs)}"
        stored = StoredRun(RunSpec(name, graph.settings.limits, fail_fast), graph)
        ranks = self.rng.sample(range(len(graph)), len(graph))
        for position, task in enumerate(graph.tasks.values()):
            stored.add(encode((position, ranks[position], vars(task), None)))
        self.store.runs[name] = stored
        self.leader.load(stored)
        return stored

    def send(self, run, action, *args, **options):
        self.store.inbox.append((run, action, args, options))

    def live(self):
        """A time of troubles, and then calm, in which every run must end."""
        rng = self.rng
        self.mishaps, self.steering = rng.choice((0, 0.04, 0.15)), rng.choice((0, 0.1, 0.4))
        runs, turns = rng.randint(1, 3), rng.randint(10, 70)
        arrivals = [0, *(rng.randrange(turns) for _ in range(runs - 1))]
        for turn in range(turns):
            for _ in range(arrivals.count(turn)):
                self.submit(random_graph(rng), fail_fast=rng.random() < 0.2)
            self._misbehave()
            while rng.random() < self.steering:
                self._steer(rng.choice(list(self.store.runs.values())))
            self.turn(0.6)
        self.settle()

    def settle(self):
        self.mishaps, store = 0.0, self.store
        for name in store.runs:
            self.send(name, "resume")
        for _ in range(MOST_TURNS):
            self.turn(0.8)
            live = [name for name, run in store.runs.items() if run.header.ended is None]
            if self.leader.idle and not (live or store.inbox):
                self._check_nothing_leaks()
                return
            for name in live:
                self.send(name, "claim", 3, "person", None)
        raise AssertionError("a run never ends")

    def turn(self, diligence):
        store, rng = self.store, self.rng
        self.now += rng.choice((0.01, 0.1, 0.5))
        self.workers.work(diligence)
        self._report_claims(diligence)
        decisions, deferred, claims = self.leader.turn(self.now, self.workers.slots)
        if rng.random() < self.mishaps / 3:
            self._rebuild()  # The commit never arrives.
            return
        if decisions:
            self.judge.before_commit(decisions)
            store.commit(decisions, self.leader.engine.fence)
            self.judge.after_commit(decisions, self.now)
        self.sent += [m for m in store.inbox if m[1] in FROM_WORKERS and m not in deferred]
        store.inbox = deferred
        self.claims += claims
        for token in store.stops & store.offers.keys():
            self.workers.take_back(token)
        if self.leader.idle and rng.random() < 0.3:
            self._check_slots_are_used()
        if rng.random() < self.mishaps * (3 if self.leader.under_way else 0.5):
            self._rebuild()

    def _rebuild(self):
        seen = self.judge.seen
        seen["rebuild"] += 1
        for stored in self.store.runs.values():
            seen["rebuild in a reset"] += bool(stored.header.reset)
            owners = set(stored.groups.values()) - {None}
            seen["rebuild in an expansion"] += any("members" not in stored.notes(o) for o in owners)
        self.leader = Leader(self.store, self.rng, self.now)

    def _misbehave(self):
        rng, workers, store = self.rng, self.workers, self.store
        if rng.random() < self.mishaps:
            workers.lose_one()
        if store.offers and rng.random() < self.mishaps:
            workers.take_back(rng.choice(list(store.offers)))
        for messages in (self.sent, workers.ghosts):
            if messages and rng.random() < 2 * self.mishaps:
                store.inbox.append(rng.choice(messages))

    def _steer(self, stored):
        rng, name = self.rng, stored.spec.id
        task = rng.choice([*stored.tasks] or ["none"])
        result = rng.choice((None, json.dumps({"go": True, "items": [0, 0]})))
        commands = (
            (1, ("cancel",), {"force": rng.random() < 0.3}),
            (1, ("pause",), {}),
            (2, ("resume",), {}),
            (3, ("retry", []), {}),
            (2, ("retry", [task]), {}),
            (4, ("mark", task, rng.choice(MARKS), result, None), {}),
            (4, ("claim", rng.randint(1, 3), "person", rng.choice((None, 0.3, 1000))), {}),
        )
        _, words, options = rng.choices(commands, [command[0] for command in commands])[0]
        self.send(name, *words, **options)

    def _report_claims(self, diligence):
        for ticket in tuple(self.claims):
            if self.rng.random() < diligence / 2:
                self.claims.remove(ticket)
                (task,) = ticket.tasks
                state = Random(f"{self.luck}{task}").choices(MARKS, (8, 1, 1))[0]
                self.send(ticket.run, "mark", task, state, None, ticket.token)

    def _check_slots_are_used(self):
        used = [ticket.demand.queue for ticket in self.store.tickets.values()]
        free = {queue for queue, slots in self.workers.slots.items() if used.count(queue) < slots}
        for stored in self.store.runs.values():
            self.judge.check_nothing_waits_in_vain(stored, free, self.now)

    def _check_nothing_leaks(self):
        store, engine = self.store, self.leader.engine
        self.now += 2  # The last starts leave their rate's period.
        self.leader.turn(self.now, {})
        leaks = {
            "tickets": store.tickets,
            "locks": store.locks,
            "stops": store.stops,
            "runs": engine.runs,
            "jobs": engine.jobs,
            "questions": engine.asking,
            "timers": len(engine.timers),
            "resources": engine.admission.resources,
            "queues": [q.name for q in engine.admission.queues.values() if q.used or q.runs],
        }
        assert not any(leaks.values()), f"something leaks: {leaks}"
