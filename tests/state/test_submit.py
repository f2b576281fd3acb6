"""A run comes to exist once and whole, and goes without a trace."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dagdispatch import Graph
from dagdispatch.errors import RefusedError, ServerError
from dagdispatch.state.logs import Output
from dagdispatch.state.submit import UPLOAD_SECONDS
from tests.support.by_hand import one_task, success

TWO_PAGES = Graph.from_mapping({f"t{n}": [] for n in range(1001)})


def faulty(store, fails, *, after_sending=False):
    """A channel whose calls fail where `fails(calls)`."""
    channel = store.server.channel()
    send = channel.call

    def call(*calls, **options):
        if not fails(calls):
            return send(*calls, **options)
        if after_sending:
            send(*calls, **options)
        raise ServerError("Cut off.")

    channel.call = call
    return channel


def is_last_page(calls):
    return calls[-1][0] == "HSET" and len(calls[-1]) == 4


def expire(store, run):
    store.redis.zadd(store.keys.expiry, {run: 1}, xx=True)
    store.step()


def traces(store, run):
    return [key for key, value in store.contents().items() if run in repr((key, value))]


def test_a_submit_that_fails_deletes_its_upload(store):
    before = store.contents()
    with pytest.raises(ServerError):
        store.submit(TWO_PAGES, channel=faulty(store, is_last_page))
    assert store.contents() == before


def test_the_dispatcher_deletes_the_upload_of_a_submit_that_died(store):
    channel = faulty(store, lambda calls: is_last_page(calls) or calls[-1][0] == "EVALSHA")
    with pytest.raises(ServerError):
        store.submit(TWO_PAGES, channel=channel)
    ((run, due),) = store.redis.zrange(store.keys.expiry, 0, -1, withscores=True)
    assert due <= store.channel.now() + UPLOAD_SECONDS + 1
    assert store.runs.latest(1) == []
    expire(store, run.decode())
    assert traces(store, run.decode()) == []


def test_a_submit_whose_reply_is_lost_makes_one_run(store):
    losses = iter([True])
    channel = faulty(store, lambda c: c[-1][0] == "EVALSHA" and next(losses, 0), after_sending=True)
    assert [store.submit(one_task(), channel=channel)] == store.runs.latest(9)
    assert store.redis.xlen(store.keys.inbox) == 1


def test_a_submit_that_never_hears_back_names_its_run_and_leaves_it_whole(store):
    channel = faulty(store, lambda calls: calls[-1][0] == "EVALSHA", after_sending=True)
    with pytest.raises(ServerError, match="may have been submitted") as error:
        store.submit(one_task(), channel=channel)
    (run,) = store.runs.latest(9)
    assert run in str(error.value)
    assert store.runs.rows(run, ["a"])


def test_concurrent_submits_with_one_key_make_one_run(store):
    with ThreadPoolExecutor(6) as pool:
        runs = pool.map(lambda _: store.submit(one_task(), "k", store.server.channel()), range(6))
    assert [*set(runs)] == store.runs.latest(9)
    assert len(store.redis.keys("*:tasks")) == 1


def test_a_key_with_another_graph_is_refused(store):
    run = store.submit(one_task(), "k")
    before = store.contents()
    with pytest.raises(RefusedError, match=run):
        store.submit(one_task(retries=1), "k")
    assert store.contents() == before


def test_an_expired_run_leaves_only_its_history_and_word_of_its_deletion_and_frees_its_key(store):
    link, run = store.worker(), store.submit(one_task(), "k")
    store.step()
    job, _ = link.slot(0).exchange(None)
    link.slot(0).send(success(link, job), [("a", 1, Output(b"hi", b"", 2))])
    link.leave()
    store.step()
    assert store.redis.zscore(store.keys.expiry, run) > store.channel.now() + 6 * 86400
    expire(store, run)
    assert {*traces(store, run)} == {store.keys.deleted.encode(), store.keys.past("graph").encode()}
    assert store.submit(one_task(retries=1), "k") != run


def test_an_unfinished_run_never_expires(store):
    _, run = store.queued()
    assert store.redis.zscore(store.keys.expiry, run) is None
    assert {store.redis.ttl(key) for key in store.redis.keys(f"*{run}*")} == {-1}
