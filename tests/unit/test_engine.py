"""Races that are too narrow for random histories, as plain lists of events."""

from random import Random

import pytest

from dagdispatch import get_ready
from dagdispatch.admission.admission import Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.engine import commands
from dagdispatch.engine.engine import Engine
from dagdispatch.engine.pace import Pace
from dagdispatch.model.demand import Demand
from dagdispatch.model.graph import Graph, Limits
from dagdispatch.model.records import Counts, ForgottenJob, Header, Record, RunSpec
from dagdispatch.model.states import Outcome
from dagdispatch.model.task import Task
from tests.support.simulation.store import StoredRun


def load(engine, stored):
    engine.load(stored.spec, stored.header, Counts({}), stored)
    engine.work(bool)


def live_run(*tasks):
    engine = Engine(Random(0))
    load(engine, StoredRun.of(RunSpec("run", Limits()), Graph.of(tasks), range(len(tasks))))
    return engine


def test_an_adopted_batch_is_stored_without_the_tasks_that_were_reported_meanwhile():
    engine = live_run(*(Task(id, run="true") for id in "abc"))
    attempts = dict.fromkeys("abc", (1, 0))
    assert engine.is_settled("run")
    assert engine.adopt(ForgottenJob("token", "run", 1, "worker", 0, 0, attempts, False, None))
    engine.report("token", "worker", [Outcome("a", "success", 1, 2)], running="b")
    assert [new.job.tasks for new in engine.step().opened] == [["b"]]


def test_an_external_task_can_be_marked_in_the_step_in_which_it_becomes_ready():
    engine = live_run(Task("a", external=True), Task("b", external=True, depends_on=["a"]))
    for task in "ab":
        engine.obey("run", commands.mark, task, "success", None, None)
    assert engine.step().runs["run"].counts.states["success"] == 2


def test_a_claim_for_fewer_than_one_task_or_for_very_many_harms_nothing():
    engine = live_run(Task("a", external=True))
    assert [len(engine.claim("run", most, "person", None)) for most in (-1, 0, 10**30)] == [0, 0, 1]


def test_retry_lifts_a_cancel_even_if_no_task_is_left_to_redo():
    stored = StoredRun.of(RunSpec("run", Limits()), Graph.of([Task("a", completed=True)]), [0])
    stored.header, stored.records["a"] = (
        Header("cancelled", "cancelled", ended=1),
        Record("success"),
    )
    load(engine := Engine(Random(0)), stored)
    assert engine.obey("run", commands.retry, []) == 0
    engine.work(bool)
    assert engine.step().runs["run"].header.state == "success"


def test_a_move_that_the_table_lacks_is_never_stored():
    with pytest.raises(AssertionError, match="cannot go from pending to running"):
        live_run(Task("a")).obey("run", lambda run: run.move(run.nodes["a"], Record("running")))


def test_an_attempt_that_is_adopted_during_its_retry_delay_leaves_no_timer():
    engine = live_run(Task("a", run="true", retries=1))
    for number, ending in enumerate(("failed", "success"), 1):
        assert engine.is_settled("run")
        attempts = {"a": (number, 0)}
        assert engine.adopt(ForgottenJob("t", "run", number, "w", 0, 0, attempts, False, None))
        engine.report("t", "w", [Outcome("a", ending, 0, 0)])
    assert engine.step().ended and engine.next_timer is None


@pytest.mark.parametrize(
    ("slots", "tasks", "timeout", "batch"),
    [(500, 9000, None, 10), (50, 9000, None, 0), (500, 400, None, 0), (500, 9000, 0.2, 0)],
)
def test_short_tasks_go_in_batches_only_where_a_large_fleet_has_a_backlog(
    slots, tasks, timeout, batch
):
    pace = Pace()
    pace.observe(0.0499 * 100, 100)
    admission, run = (
        Admission(slots, lambda _, at_once: pace.batch_among(at_once, timeout)),
        RunQueues(Limits()),
    )
    for order in range(tasks):
        admission.add(run, Demand(), order, order, 0)
    jobs = [*admission.admit()]
    assert (len(jobs[0].items) * jobs[0].quick, len(jobs)) == (batch, min(slots, tasks))


@pytest.mark.parametrize(
    ("ending", "between", "last", "state"),
    [
        ("failed", "all_success", "all_done", "blocked"),
        ("success", "all_failed", "none_failed", "skipped"),
    ],
)
def test_a_task_behind_one_that_is_ruled_out_waits_for_all_its_ancestors(
    ending, between, last, state
):
    tasks = [
        Task("quick", external=True),
        Task("slow", external=True),
        Task("merge", depends_on=["quick", "slow"], trigger=between),
        Task("report", depends_on=["merge"], trigger=last),
    ]
    engine = live_run(*tasks)
    engine.obey("run", commands.mark, "quick", ending, None, None)
    assert engine.step().runs["run"].counts.states["pending"] == 3
    assert get_ready(Graph.of(tasks), {"quick": ending, "slow": "running"}) == []
    engine.obey("run", commands.mark, "slow", "success", None, None)
    step = engine.step()
    assert step.ended and step.runs["run"].counts.states[state] == 1
