"""The commit's guards: a stale or mistaken dispatcher gets an error, and writes nothing."""

import pytest

from dagdispatch import Graph
from dagdispatch.clocks import Clocks
from dagdispatch.state.channel import StaleError
from dagdispatch.state.leadership import Leadership
from tests.support.by_hand import one_task, success


def assert_refused(store, calls, words):
    before = store.contents()
    with pytest.raises(StaleError, match=words):
        store.channel.call(calls[-1])
    assert store.contents() == before


def about_to_grant(store):
    store.worker()
    run = store.submit(one_task(mutex=["db"]))
    return run, store.decide()


def test_a_deposed_leader_writes_nothing(store):
    _, calls = about_to_grant(store)
    store.lead()
    assert_refused(store, calls, "another dispatcher leads")


def test_a_commit_after_a_missing_one_is_refused(store):
    about_to_grant(store)
    assert_refused(store, store.decide(), "a commit is missing")


def test_a_task_that_is_not_in_its_from_state_is_not_moved(store):
    run, calls = about_to_grant(store)
    store.redis.hset(store.keys.run(run).records, "a", '["success",1]')
    assert_refused(store, calls, r"a is \[success\], not \[pending\]")


def test_a_mutex_that_is_held_is_not_granted(store):
    _, calls = about_to_grant(store)
    store.redis.hset(store.keys.locks, "db", "another")
    assert_refused(store, calls, r"db is \[another\]")


def test_a_mutex_is_freed_only_for_its_holder(store):
    link, _ = store.queued(one_task(mutex=["db"]))
    job, _ = link.slot(0).exchange(None)
    link.slot(0).send(success(link, job))
    store.redis.hset(store.keys.locks, "db", "another")
    assert_refused(store, store.decide(), r"db is \[another\]")


def test_a_repeated_commit_applies_once(store):
    run, calls = about_to_grant(store)
    assert store.channel.call(calls[-1]) == [1]
    after = store.contents()
    assert store.channel.call(calls[-1]) == [0]
    assert store.contents() == after
    assert store.state(run) == "queued"


def test_a_commit_that_arrives_after_a_later_one_is_refused(store):
    _, calls = about_to_grant(store)
    store.channel.call(*calls)
    store.step()
    assert_refused(store, calls, "a commit is missing")


def test_a_mutex_passes_to_the_next_task_in_one_commit_with_a_higher_fence(store):
    link, _ = store.queued(one_task(mutex=["db"]).add_node("b", run="true", mutex=["db"]))
    first, _ = link.slot(0).exchange(None)
    link.slot(0).send(success(link, first))
    store.step()
    second, _ = link.slot(0).exchange(None)
    assert store.redis.hgetall(store.keys.locks) == {b"db": second.token.encode()}
    assert second.fence > first.fence


def test_a_task_may_hold_more_mutexes_than_lua_unpacks(store):
    store.queued(Graph().add_node("a", run="true", mutex=[f"m{n}" for n in range(4100)]))
    assert store.redis.hlen(store.keys.locks) == 4100


def test_only_one_leads_until_it_resigns(store):
    other = Leadership(store.server, Clocks())
    store.redis.persist(store.keys.leader)
    assert other.try_to_lead() is None
    other.resign()
    assert other.try_to_lead() is None
    assert store.leadership.surely_leads()
    store.leadership.resign()
    assert not store.leadership.surely_leads()
    assert other.try_to_lead() is not None


def test_a_dispatcher_notices_a_server_that_lacks_a_grant_which_it_saw_stored(store):
    store.queued()
    store.redis.delete(store.keys.leader)
    standby = Leadership(store.server, Clocks())
    standby.try_to_lead()
    assert not standby.is_behind()
    store.redis.hset(store.keys.meta, "fence", 1)
    standby.try_to_lead()
    assert standby.is_behind()


def test_a_message_that_cannot_be_read_does_not_stop_the_dispatcher(store):
    store.redis.xadd(store.keys.inbox, {"m": '["unheard of"]'})
    _, run = store.queued()
    assert store.state(run) == "queued"
