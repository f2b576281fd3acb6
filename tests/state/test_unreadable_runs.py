import pytest

from dagdispatch import Graph
from dagdispatch.audit.audit import audit
from dagdispatch.manifest.prepare import prepare
from tests.support.by_hand import CLOCKS, one_task, success


@pytest.mark.parametrize("part", ["info", "header", "counts", "row", "record", "job", "everything"])
def test_a_run_that_is_damaged_with_a_job_in_flight_fails_alone(store, part):
    link, broken = store.queued(one_task(mutex=["db"]))
    job, _ = link.slot(0).exchange(None)
    sound, keys = store.submit(one_task(mutex=["db"])), store.keys.run(broken)
    store.settle()
    places = {
        "row": (keys.rows, "a"),
        "record": (keys.records, "a"),
        "job": (store.keys.jobs, job.token),
    }
    if part == "everything":
        store.redis.delete(*keys.all())
    else:
        store.redis.hset(*places.get(part, (keys.meta, part)), '["running", {"id": 3}')
    store.lead()
    store.settle()
    assert link.heartbeat(1).stop == {job.token}
    assert store.state(sound) == "pending"
    link.slot(0).send(success(link, job))
    store.leader._began -= CLOCKS.lease  # Of a job that cannot be read, a report proves nothing.
    store.step()
    store.settle()
    assert store.state(sound) == "queued"
    assert store.runs.active() == store.engine.runs() == [sound]
    if part != "everything":
        header = store.runs.summary(broken).header
        assert header.state == "failed" and "cannot be read" in header.reason
    if part in ("info", "row", "record"):
        assert any(f"{broken} is damaged" in text for text in audit(store.server, patience=0))


def test_a_run_whose_child_cannot_be_read_fails_alone(store):
    broken = store.submit(prepare(Graph().add_node("a", graph=one_task())))
    store.redis.delete(store.keys.run(broken).definitions)
    _, sound = store.queued()
    store.settle()
    assert (store.runs.summary(broken).header.state, store.state(sound)) == ("failed", "queued")


def test_a_run_whose_tasks_cannot_be_read_fails_and_says_why(store):
    broken = store.submit(one_task())
    store.redis.hset(store.keys.run(broken).rows, "a", "[]")
    _, sound = store.queued()
    assert store.state(sound) == "queued"
    header = store.runs.summary(broken).header
    assert header.state == "failed"
    assert "cannot be read" in header.reason
