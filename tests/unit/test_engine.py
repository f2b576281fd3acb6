"""Races that are too narrow for random histories, as plain lists of events."""

from random import Random

from dagdispatch.graph.settings import Limits
from dagdispatch.graph.task import Task
from dagdispatch.readiness import steering
from dagdispatch.readiness.adoption import adopt
from dagdispatch.readiness.engine import Engine
from dagdispatch.readiness.header import Header, RunSpec
from dagdispatch.readiness.resets import finish_reset
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import Outcome


def live_run(*tasks):
    engine = Engine(Random(0))
    run = Run(engine, RunSpec("run", Limits()), Header(), None)
    engine.add(run)
    for at, task in enumerate(tasks):
        run.add(task, at, at, None, b"row")
    list(run.survey())
    engine.release(run)
    return engine, run


def test_an_adopted_batch_is_stored_without_the_tasks_that_were_reported_meanwhile():
    engine, run = live_run(*(Task(id, run="true") for id in "abc"))
    assert adopt(run, "token", 1, "worker", dict.fromkeys("abc", 1))
    engine.report("token", "worker", [Outcome("a", "success", 1, 2)], running="b")
    assert engine.step().opened["token"].ticket.tasks == ["b"]


def test_an_external_task_can_be_marked_in_the_step_in_which_it_becomes_ready():
    _, run = live_run(Task("a", external=True), Task("b", external=True, depends_on=["a"]))
    for task in "ab":
        steering.mark(run, task, "success", None, None)
    assert run.counts["success"] == 2


def test_a_claim_for_fewer_than_one_task_or_for_very_many_harms_nothing():
    _, run = live_run(Task("a", external=True))
    assert [len(steering.claim(run, most, "person", None)) for most in (-1, 0, 10**30)] == [0, 0, 1]


def test_retry_lifts_a_cancel_even_if_no_task_is_left_to_redo():
    engine, run = live_run(Task("a", completed=True))
    steering.cancel(run)
    engine.step()
    assert run.header.state == "cancelled"
    engine.add(run)
    assert steering.retry(run, []) == 0
    list(finish_reset(run))
    engine.release(run)
    engine.step()
    assert run.header.state == "success"
