"""The leader keeps its promise through random histories. DAGDISPATCH_TEST_HISTORIES runs more."""

import os
from collections import Counter
from random import Random

import pytest

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.limits import Limit
from dagdispatch.dispatcher.inbox import Inbox
from dagdispatch.engine import commands, deciding
from dagdispatch.engine.context import Timers
from dagdispatch.engine.engine import Engine
from dagdispatch.engine.run import Run
from tests.support.simulation.graphs import random_graph
from tests.support.simulation.world import World, shrink_pages

HISTORIES = int(os.environ.get("DAGDISPATCH_TEST_HISTORIES", "400"))
SIZES = [(1, 1), (2, 3), (4, 8), (2000, 2000)]


def live_through(seeds):
    seen = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.live()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += world.judge.seen
    return seen


@pytest.mark.parametrize(("page", "moves"), SIZES)
def test_every_history_keeps_the_invariants_and_ends(monkeypatch, page, moves):
    shrink_pages(monkeypatch, page, moves)
    seen = live_through(range(SIZES.index((page, moves)), HISTORIES, len(SIZES)))
    expected = {"batch", "blocked", "cancelled", "dropped", "marked", "paused", "worker lost"}
    if page < 4:
        expected |= {"rebuild in a reset", "rebuild in an expansion"}
    assert expected <= seen.keys()


def test_outcomes_do_not_depend_on_the_order_of_finishes(monkeypatch):
    shrink_pages(monkeypatch, 3, 5)
    for luck in range(HISTORIES // 20):
        graph, endings = random_graph(Random(luck)), []
        for order in range(3):
            world = World(f"{luck} {order}", luck)
            run = world.submit(graph)
            world.settle()
            endings.append((run.header.state, {task: run.state(task) for task in run.tasks}))
        assert endings[0] == endings[1] == endings[2], luck


def dropped_token_check(report):
    def planted(engine, token, worker, outcomes, running=None):
        if not engine.run_of(token) and outcomes:
            heirs = (job.token for job, _, _ in engine.jobs() if outcomes[0].task in job.tasks)
            token = next(heirs, token)
        report(engine, token, worker, outcomes, running)

    return planted


def early_unlock(claimed):
    def planted(engine, token, worker, when):
        claimed(engine, token, worker, when)
        if token < "8" and any(j.token == token and j.demand.mutexes for j, _, _ in engine.jobs()):
            engine.returned(token, lost=True)

    return planted


def early_start(verdict_on):
    return lambda run, node: (
        "run" if node.unfinished == 1 < node.dependencies else verdict_on(run, node)
    )


def unlimited(kind):
    return lambda fits: lambda self, lane, amount: self.kind == kind or fits(self, lane, amount)


def shallow_reset(affected):
    def shallow(run, reset):
        found = yield from affected(run, reset)
        return {node: replaced for node, replaced in found.items() if node.state != "success"}

    return shallow


def nothing(_):
    return lambda *_: None


@pytest.mark.parametrize(
    ("owner", "name", "plant", "finding"),
    [
        (Engine, "report", dropped_token_check, "late result"),
        (Engine, "claimed", early_unlock, "two tasks run under one mutex"),
        (deciding, "verdict_on", early_start, "starts early"),
        (Limit, "fits", unlimited("cap"), "cap is exceeded"),
        (Limit, "fits", unlimited("budget"), "budget is exceeded"),
        (Admission, "warm", lambda _: lambda self, name: self._limit("rate", name), "rate is"),
        (Admission, "resume", nothing, "beside a free slot"),
        (commands, "_affected", shallow_reset, "rests on a replaced"),
        (commands, "_most_attempts", lambda _: lambda _: 0, "number is used again"),
        (Run, "outcome", lambda _: lambda _: "success", "false outcome"),
        (Run, "halts", nothing, "starts in a stopped run"),
        (Inbox, "cursor", lambda _: property(lambda self: self.last_read), "never ends"),
        (Timers, "cancel", nothing, "leaks"),
    ],
)
def test_the_checks_catch_a_planted_bug(monkeypatch, owner, name, plant, finding):
    shrink_pages(monkeypatch, 4, 8)
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))

    def findings():
        for seed in (165, 400, *range(3000)):  # The first two show the rarest bugs.
            try:
                World(seed).live()
            except (AssertionError, KeyError) as error:
                yield str(error)

    assert any(finding in text for text in findings())
