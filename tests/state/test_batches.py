from dagdispatch import Graph
from dagdispatch.model.states import Outcome
from dagdispatch.state.messages import Command, Report
from tests.support.by_hand import success


def test_a_mark_on_one_task_of_a_batch_leaves_the_others_alone(store):
    link, run = store.queued(Graph().add_node("t", run="true", for_each=[*range(60)]))
    store.settle()
    while len((job := link.slot(0).exchange(None)[0]).attempts) < 3:
        outcomes = [Outcome(each.task, "success", 1, 1.0001) for each in job.attempts]
        link.slot(0).send(Report(run, job.token, link.name, outcomes))
        store.settle()
    first, marked, *_ = (each.task for each in job.attempts)
    store.runs.send(Command("1", run, "mark", [marked], state="skipped"))
    link.slot(0).send(Report(run, job.token, link.name, [], running=first))
    store.settle()
    assert not link.heartbeat(1).stop
    assert (store.state(run, first), store.state(run, marked)) == ("running", "skipped")
    link.slot(0).send(success(link, job))
    store.settle()
    assert (store.state(run, first), store.state(run, marked)) == ("success", "skipped")
