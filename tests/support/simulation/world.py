"""One history: runs, workers, operators and faults, all drawn from a seed."""

import json
from collections import deque
from random import Random

from dagdispatch.clocks import Clocks
from dagdispatch.dispatcher.leader import Leader
from dagdispatch.engine import commands, deciding, engine, run
from dagdispatch.model.records import RunSpec
from dagdispatch.model.states import MARKS
from dagdispatch.state.messages import Command, Submitted
from tests.support.simulation.graphs import random_graph
from tests.support.simulation.judge import Judge
from tests.support.simulation.store import ModelStore, StoredRun
from tests.support.simulation.workers import Workers

MOST_TURNS = 3000


def shrink_pages(monkeypatch, page, moves):
    """So that small graphs take the paths of huge ones."""
    for module in (run, engine, deciding, commands):
        monkeypatch.setattr(module, "PAGE", page)
    monkeypatch.setattr(engine, "MOST_MOVES", moves)


class World:
    def __init__(self, seed, luck=None):
        """`luck` decides how each attempt ends, and `seed` all else."""
        self.rng = rng = Random(seed)
        self.luck = seed if luck is None else luck
        self.now, self.mishaps, self.steering = 1.0, 0.0, 0.0
        self.tiny = rng.random() < 0.6
        self.store = ModelStore(self)
        self.judge = Judge(self.store)
        self.workers = Workers(self)
        self.sent = deque(maxlen=30)
        self._lead()

    def submit(self, graph, *, fail_fast=False):
        name, ranks = f"run{len(self.store.runs)}", self.rng.sample(range(len(graph)), len(graph))
        stored = StoredRun.of(RunSpec(name, graph.settings.limits, fail_fast), graph, ranks)
        self.store.runs[name] = stored
        self.store.tell(Submitted(name))
        return stored

    def send(self, message):
        """As a worker. It may arrive again later."""
        self.store.tell(message)
        self.sent.append(message)

    def command(self, run, action, **details):
        self.store.tell(Command(str(self.store.sent), run, action, **details))

    @property
    def idle(self):
        return not (self.leader.engine.has_work or self.store.inbox)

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
            self.command(name, "resume")
        for _ in range(MOST_TURNS):
            self.turn(0.8)
            live = [name for name, run in store.runs.items() if run.header.ended is None]
            if self.idle and not live:
                self._check_nothing_leaks()
                return
            for name in live:
                self.command(name, "claim", most=3, claimer="person")
        raise AssertionError("a run never ends")

    def turn(self, diligence):
        rng, leader = self.rng, self.leader
        self.now = round(self.now + rng.choice((0.01, 0.1, 0.5)), 3)
        self.workers.work(diligence)
        self._report_claims(diligence)
        leader.unsent = []
        leader.send()
        leader.decide()
        if rng.random() < self.mishaps / 3:
            self._rebuild()  # The commit never arrives.
            return
        leader.send()
        if self.idle and rng.random() < 0.3:
            self._check_slots_are_used()
        if rng.random() < self.mishaps * (3 if leader.engine.has_work else 0.5):
            self._rebuild()

    def _lead(self):
        store, rng = self.store, self.rng
        settings = {"retention": 1e9, "clock": lambda: self.now, "random": Random(rng.random())}
        self.leader = Leader(store, store.handover(), Clocks(), **settings)
        self.leader._slice = lambda: lambda: rng.random() < 0.3  # The clock stands within a turn.

    def _rebuild(self):
        seen = self.judge.seen
        seen["rebuild"] += 1
        for stored in self.store.runs.values():
            seen["rebuild in a reset"] += bool(stored.header.reset)
            owners = set(stored.groups.values()) - {None}
            seen["rebuild in an expansion"] += any(stored.notes(o).members is None for o in owners)
        self._lead()

    def _misbehave(self):
        rng, workers, store = self.rng, self.workers, self.store
        if rng.random() < self.mishaps:
            workers.lose_one()
        if store.offers and rng.random() < self.mishaps:
            workers.take_back(rng.choice(list(store.offers)))
        for messages in (self.sent, workers.ghosts):
            if messages and rng.random() < 2 * self.mishaps:
                store.tell(rng.choice(messages))

    def _steer(self, stored):
        rng, name = self.rng, stored.spec.id
        task = rng.choice([*stored.tasks] or ["none"])
        result = rng.choice((None, json.dumps({"go": True, "items": [0, 0]})))
        lease, force = rng.choice((None, 0.3, 1000)), rng.random() < 0.7
        commands = (
            (1, "cancel", {"force": rng.random() < 0.3}),
            (1, "pause", {}),
            (2, "resume", {}),
            (3, "retry", {}),
            (2, "retry", {"tasks": [task]}),
            (
                4,
                "mark",
                {"tasks": [task], "state": rng.choice(MARKS), "result": result, "force": force},
            ),
            (4, "claim", {"most": rng.randint(1, 3), "claimer": "person", "lease": lease}),
        )
        _, action, details = rng.choices(commands, [command[0] for command in commands])[0]
        self.command(name, action, **details)

    def _report_claims(self, diligence):
        for claim in tuple(self.store.claims):
            if self.rng.random() < diligence / 2:
                self.store.claims.remove(claim)
                state = Random(f"{self.luck}{claim.task}").choices(MARKS, (8, 1, 1))[0]
                job = self.store.jobs.get(claim.token)
                run = job.run if job else "run0"
                self.command(run, "mark", tasks=[claim.task], state=state, token=claim.token)

    def _check_slots_are_used(self):
        used = [job.demand.queue for job in self.store.jobs.values()]
        free = {queue for queue, slots in self.workers.slots.items() if used.count(queue) < slots}
        for stored in self.store.runs.values():
            self.judge.check_nothing_waits_in_vain(stored, free, self.now)

    def _check_nothing_leaks(self):
        self.now += 2  # The last starts leave their rate's period.
        self.leader.decide()
        store, engine = self.store, self.leader.engine
        context, admission = engine._context, engine._admission
        leaks = {
            "stored jobs": store.jobs,
            "locks": store.locks,
            "stops": store.stops,
            "runs": engine.runs() or self.leader._runs.infos,
            "jobs": engine.jobs(),
            "work": engine.has_work,
            "timers": len(context.timers),
            "limits": admission.limits,
            "queues": [q.name for q in admission.queues.values() if q.used or q.runs],
        }
        assert not any(leaks.values()), f"something leaks: {leaks}"
