"""Slots that claim, run and report jobs as workers do, and that die."""

import json
from dataclasses import dataclass, field
from random import Random

from dagdispatch.model.records import Job
from dagdispatch.model.states import FAILED, FATAL, SKIPPED, STOPPED, SUCCESS, Detail, Outcome
from dagdispatch.state.messages import Claimed, Report, Returned
from tests.support.simulation.graphs import RATE


@dataclass(eq=False)
class Held:
    job: Job
    attempts: dict
    """Of the tasks that are yet to end."""
    since: float
    outcomes: list = field(default_factory=list)


def fate(key, token):
    """How an attempt ends, and its detail. A result names the job that made it."""
    rng = Random(key)
    ending = rng.choices((SUCCESS, FAILED, FATAL, SKIPPED), (82, 12, 2, 4))[0]
    if ending != SUCCESS:
        return ending, Detail(error="it went wrong", exit_code=rng.randint(1, 2))
    value = {"token": token, "go": rng.random() < 0.7, "items": [0] * rng.randint(0, 4)}
    return ending, Detail(json.dumps(value)) if rng.random() < 0.6 else None


class Workers:
    def __init__(self, world):
        self.world, self.rng, self.store = world, world.rng, world.store
        self.slots = {"default": self.rng.randint(1, 4), "other": self.rng.randint(1, 2)}
        self.held = []
        self.rated_starts = []
        self.ghosts = []
        """Reports of workers that were given up for lost, which may yet arrive."""

    def work(self, diligence):
        for held in tuple(self.held):
            if self.rng.random() < diligence:
                self._go_on(held)
        for token in tuple(self.store.offers):
            job = self.store.jobs[token]
            queue = job.demand.queue
            busy = sum(held.job.demand.queue == queue for held in self.held)
            if busy < self.slots[queue] and self.rng.random() < diligence:
                self._claim(job)

    def lose_one(self):
        if self.held:
            held = self.held.pop(self.rng.randrange(len(self.held)))
            job = held.job
            late = [self._outcome(held, task) for task in held.attempts]
            self.ghosts.append(Report(job.run, job.token, "w", late))
            self.world.send(Returned(job.token, lost=True))

    def take_back(self, token):
        """The reply to a claim is lost."""
        del self.store.offers[token]
        if self.rng.random() < 0.3:
            self.world.send(Claimed(token, "w"))
        self.world.send(Returned(token))

    def _claim(self, job):
        world, run = self.world, self.store.runs[job.run]
        attempts = self.store.offers.pop(job.token)
        if run.header.state == "paused" or any(map(run.halts, attempts)):
            world.send(Returned(job.token))
            return
        for other in self.held:
            shared = set(other.job.demand.mutexes) & set(job.demand.mutexes)
            assert not shared, "two tasks run under one mutex"
        if job.demand.category == "rated":
            self.rated_starts += [world.now] * len(attempts)
            recent = [at for at in self.rated_starts if at > world.now - RATE.seconds + 1e-6]
            assert len(recent) <= RATE.starts, "a rate is exceeded"
        self.held.append(Held(job, attempts, world.now))
        if not job.quick:
            world.send(Claimed(job.token, "w"))

    def _go_on(self, held):
        stopped = held.job.token in self.store.stops and self.rng.random() < 0.7
        while held.attempts:
            task = next(iter(held.attempts))
            if held.job.quick and not stopped and self.rng.random() < 0.1:
                held.attempts = {task: held.attempts[task]}
                self._report(held, running=task)
                return
            outcome = self._outcome(held, task)
            if stopped or self.rng.random() < self.world.mishaps / 2:
                held.outcomes.append(outcome._replace(ending=STOPPED, detail=None))
                break
            held.outcomes.append(outcome)
            self.world.judge.ran(held.job, task, held.attempts.pop(task))
        self.held.remove(held)
        self._report(held)

    def _outcome(self, held, task):
        world, job = self.world, held.job
        ending, detail = fate(f"{world.luck}{job.run}{task}{held.attempts[task]}", job.token)
        seconds = 0.0005 if world.tiny else world.now - held.since
        return Outcome(task, ending, world.now - seconds, world.now, detail)

    def _report(self, held, running=None):
        outcomes, held.outcomes = held.outcomes, []
        self.world.send(Report(held.job.run, held.job.token, "w", outcomes, running))
