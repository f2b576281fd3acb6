from tests.support.by_hand import one_task


def test_a_run_whose_settings_cannot_be_read_holds_up_no_other(store):
    broken = store.submit(one_task())
    store.redis.hset(store.keys.run(broken).meta, "info", '{"id": 3}')
    _, sound = store.queued()
    assert store.state(sound) == "queued"
    store.lead()
    store.step()
    assert store.engine.runs() == [sound]


def test_a_run_whose_tasks_cannot_be_read_fails_and_says_why(store):
    broken = store.submit(one_task())
    store.redis.hset(store.keys.run(broken).rows, "a", "[]")
    _, sound = store.queued()
    assert store.state(sound) == "queued"
    header = store.runs.summary(broken).header
    assert header.state == "failed"
    assert "cannot be read" in header.reason
