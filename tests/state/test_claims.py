"""Claims, reports, dismissals and withdrawals."""

import pytest
from rq import Queue

from dagdispatch.model.states import Outcome
from dagdispatch.state.channel import StaleError
from dagdispatch.state.logs import Output
from dagdispatch.state.messages import Command, Report
from tests.support.by_hand import one_task, success


def claim(store, link, slot=0):
    """Without waiting: an idle slot blocks until it is woken."""
    store.redis.rpush(store.keys.wake(link.queues[0]), "")
    claimed = link.slot(slot).exchange(None)
    return claimed and claimed[0]


def lapse(store, link):
    store.redis.zadd(store.keys.leases, {link.name: 1})


def dismiss(store, link):
    return store.channel.call(store.script("dismiss", link.name, link.queues, 0))[0]


def test_a_job_goes_to_one_slot(store):
    link, run = store.queued()
    assert claim(store, link).token == store.job().token
    assert claim(store, store.worker()) is None
    store.step()
    assert store.state(run) == "running"


def test_a_stock_worker_claims_by_token_and_only_once(store):
    link, _ = store.queued()
    ticket = f"default:{store.job().token}"
    assert link.slot(0).claim("default:another") is None
    assert link.slot(0).claim(ticket)
    assert store.worker().slot(0).claim(ticket) is None
    assert claim(store, store.worker()) is None


def test_a_claim_from_an_earlier_turn_is_void(store):
    link, _ = store.queued()
    slot = link.slot(0)
    store.redis.hset(store.keys.held(link.name), "0", "7:")
    assert slot.exchange(None) is None
    assert store.redis.llen(store.keys.wake("default")) == 1
    assert claim(store, store.worker())


def test_a_claim_whose_reply_was_lost_costs_no_attempt(store):
    link, run = store.queued()
    lost = claim(store, link)
    link.slot(0).held = None
    assert claim(store, link) is None
    store.step()
    again = claim(store, link)
    assert (again.run, again.attempts[0].number) == (run, 1)
    assert again.token != lost.token


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_command_bars_claims_before_the_dispatcher_has_read_it(store, action):
    link, run = store.queued(one_task(mutex=["db"]))
    store.runs.send(Command("1", run, action))
    assert claim(store, link) is None
    store.step()
    assert store.state(run) == {"pause": "pending", "cancel": "cancelled"}[action]
    assert not store.redis.exists(store.keys.locks, store.keys.jobs, store.keys.stops)


def test_a_command_that_is_sent_twice_is_heard_once(store):
    _, run = store.queued()
    before = store.redis.xlen(store.keys.inbox)
    for _ in range(2):
        store.runs.send(Command("1", run, "pause"))
    assert store.redis.xlen(store.keys.inbox) == before + 1


def test_nothing_is_claimed_while_rq_is_suspended(store):
    link, _ = store.queued()
    store.redis.set(store.keys.rq.suspended, 1)
    assert claim(store, link) is None
    store.redis.delete(store.keys.rq.suspended)
    assert claim(store, link)


def test_nothing_is_claimed_from_a_server_that_the_dispatcher_has_not_accepted(store):
    link, _ = store.queued()
    store.redis.hset(store.keys.meta, "server", "the one before")
    assert claim(store, link) is None


def test_the_jobs_of_another_rq_application_stay_in_their_order(store):
    queue = Queue(connection=store.redis)
    before = queue.enqueue(print)
    link, _ = store.queued()
    after = queue.enqueue(print)
    assert claim(store, link)
    assert claim(store, link, slot=1) is None
    assert [job.id for job in queue.jobs] == [before.id, after.id]


def test_a_slot_with_two_queues_passes_on_the_wake_up_of_the_job_that_it_left(store):
    link = store.worker(["first", "second"], slots=2)
    store.submit(one_task(queue="first").add_node("b", run="true", queue="second"))
    store.step()
    store.redis.delete(store.keys.wake("first"))
    assert link.slot(0).exchange(None)[0].attempts[0].task == "a"
    assert store.redis.llen(store.keys.wake("second")) == 1


def test_a_repeated_report_counts_once_and_keeps_any_bytes(store):
    link, run = store.queued()
    report, output = success(link, claim(store, link)), Output(b"\xff\0:", b"end", 100)
    for _ in range(2):
        link.slot(0).send(report, [("a", 1, output)])
    store.step()
    assert store.runs.summary(run).counts.states["success"] == 1
    assert store.runs.output(run, "a", 1) == output


def test_a_worker_that_has_renewed_in_the_meantime_is_not_dismissed(store):
    link, _ = store.queued()
    lapse(store, link)
    link.heartbeat(1)
    assert dismiss(store, link) == 0


def test_a_deposed_leader_neither_dismisses_nor_withdraws(store):
    link, _ = store.queued()
    lapse(store, link)
    calls = (
        store.script("dismiss", link.name, link.queues, 0),
        store.script("withdraw", store.job()),
    )
    store.lead()
    for call in calls:
        with pytest.raises(StaleError):
            store.channel.call(call)


def test_a_success_reported_just_as_the_lease_ends_is_kept_and_not_run_again(store):
    link, run = store.queued()
    job = claim(store, link)
    lapse(store, link)
    link.slot(0).send(success(link, job))
    assert dismiss(store, link) == 1
    store.worker()
    store.step()
    assert store.runs.summary(run).header.state == "success"
    assert not store.redis.exists(store.keys.jobs)


def test_a_report_after_the_dismissal_is_refused_and_its_worker_is_told_to_stop(store):
    link, run = store.queued()
    job = claim(store, link)
    lapse(store, link)
    dismiss(store, link)
    store.worker()
    store.step()
    assert link.heartbeat(1).stop == {job.token}
    link.slot(0).send(success(link, job), [("a", 1, Output(b"late", b"", 4))])
    store.step()
    assert store.state(run) == "queued"
    assert store.runs.output(run, "a", 1) == Output()


def test_a_dismissed_worker_claims_nothing_and_leaves_no_key(store):
    link, _ = store.queued()
    claim(store, link)
    link.heartbeat(1)
    assert store.redis.zcard(store.keys.rq.listings("default")[1]) == 1
    lapse(store, link)
    dismiss(store, link)
    store.worker()
    store.step()
    assert claim(store, link) is None
    left = store.contents()
    assert not [key for key in left if link.name.encode() in key or b":wip:" in key]


def test_a_withdrawn_job_cannot_be_claimed_and_a_claimed_one_cannot_be_withdrawn(store):
    link, _ = store.queued()
    assert store.channel.call(store.script("withdraw", store.job())) == [1]
    assert claim(store, link) is None
    store.step()
    assert claim(store, link)
    assert store.channel.call(store.script("withdraw", store.job())) == [0]


def test_only_a_job_that_was_popped_and_not_claimed_is_a_stray(store):
    link, _ = store.queued()
    ticket = store.job()
    assert store.channel.call(store.script("withdraw", ticket, "stray")) == [0]
    store.redis.lpop(store.keys.rq.queue("default"))
    assert store.channel.call(store.script("withdraw", ticket, "stray")) == [1]
    assert link.slot(0).claim(f"default:{ticket.token}") is None


@pytest.mark.parametrize(("still_held", "state"), [(True, "running"), (False, "queued")])
def test_a_running_job_that_its_worker_does_not_hold_is_issued_again(store, still_held, state):
    link, run = store.queued()
    assert link.slot(0).exchange(None)
    store.step()
    if not still_held:
        store.redis.delete(store.keys.held(link.name))
    store.leader._leases.next_confirmation = 0
    store.step()
    store.step()
    assert store.state(run) == state


def test_an_attempt_never_seems_to_start_before_its_grant(store):
    link, run = store.queued()
    job = claim(store, link)
    link.slot(0).send(success(link, job))  # Its clock is decades behind.
    store.step()
    (record,) = store.runs.reader.records(run, ["a"])
    assert record.queued <= record.started <= record.ended <= store.engine.now


def test_a_job_that_was_reported_is_not_claimed_though_the_server_forgot_its_claim(store):
    link, run = store.queued(one_task(mutex=["db"]))
    token = store.job().token
    done = Report(run, token, link.name, [Outcome("a", "success", 1.0, 2.0)])
    link.slot(0).send(done)
    store.step()
    assert store.state(run) == "success"
    assert claim(store, link) is None
    assert not store.redis.exists(store.keys.rq.job(token), store.keys.rq.queue("default"))
