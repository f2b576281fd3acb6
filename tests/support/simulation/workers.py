"""Slots that claim, run and report jobs as workers do, and that die."""

import json
from dataclasses import dataclass, field
from random import Random

from dagdispatch.readiness.records import Ticket
from dagdispatch.readiness.states import FAILED, FATAL, SKIPPED, STOPPED, SUCCESS, Detail, Outcome
from tests.support.simulation.graphs import RATE


@dataclass(eq=False)
class Held:
    ticket: Ticket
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
            ticket = self.store.tickets[token]
            queue = ticket.demand.queue
            busy = sum(held.ticket.demand.queue == queue for held in self.held)
            if busy < self.slots[queue] and self.rng.random() < diligence:
                self._claim(ticket)

    def lose_one(self):
        if self.held:
            held = self.held.pop(self.rng.randrange(len(self.held)))
            ticket = held.ticket
            late = [self._outcome(held, task) for task in held.attempts]
            self.ghosts.append((ticket.run, "report", (ticket.token, "w", late), {}))
            self.world.send(ticket.run, "returned", ticket.token, lost=True)

    def take_back(self, token):
        """A job is withdrawn, or the reply to its claim is lost."""
        del self.store.offers[token]
        ticket = self.store.tickets[token]
        if self.rng.random() < 0.3:
            self.world.send(ticket.run, "claimed", token, "w", self.world.now)
        self.world.send(ticket.run, "returned", token)

    def _claim(self, ticket):
        world, run = self.world, self.store.runs[ticket.run]
        attempts = self.store.offers.pop(ticket.token)
        if run.header.state == "paused" or any(map(run.halts, attempts)):
            world.send(ticket.run, "returned", ticket.token)
            return
        for other in self.held:
            shared = set(other.ticket.demand.mutexes) & set(ticket.demand.mutexes)
            assert not shared, "two tasks run under one mutex"
        if ticket.demand.category == "rated":
            self.rated_starts += [world.now] * len(attempts)
            recent = [at for at in self.rated_starts if at > world.now - RATE.seconds + 1e-6]
            assert len(recent) <= RATE.starts, "a rate is exceeded"
        self.held.append(Held(ticket, attempts, world.now))
        if not ticket.quick:
            world.send(ticket.run, "claimed", ticket.token, "w", world.now)

    def _go_on(self, held):
        stopped = held.ticket.token in self.store.stops and self.rng.random() < 0.7
        while held.attempts:
            task = next(iter(held.attempts))
            if held.ticket.quick and not stopped and self.rng.random() < 0.1:
                held.attempts = {task: held.attempts[task]}
                self._report(held, running=task)
                return
            outcome = self._outcome(held, task)
            if stopped or self.rng.random() < self.world.mishaps / 2:
                held.outcomes.append(outcome._replace(ending=STOPPED, detail=None))
                break
            held.outcomes.append(outcome)
            self.world.judge.ran(held.ticket, task, held.attempts.pop(task))
        self.held.remove(held)
        self._report(held)

    def _outcome(self, held, task):
        world, ticket = self.world, held.ticket
        ending, detail = fate(f"{world.luck}{ticket.run}{task}{held.attempts[task]}", ticket.token)
        seconds = 0.0005 if world.tiny else world.now - held.since
        return Outcome(task, ending, world.now - seconds, world.now, detail)

    def _report(self, held, running=None):
        outcomes, held.outcomes = held.outcomes, []
        self.world.send(held.ticket.run, "report", held.ticket.token, "w", outcomes, running)
