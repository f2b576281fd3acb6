"""What a client gets right when its connection, or a summary, is out of date."""

from dagdispatch import Graph
from dagdispatch.model.demand import Demand
from dagdispatch.model.records import Digest, Waiting
from dagdispatch.state.codec import encode
from tests.support.faults import gated, running
from tests.support.waiting import wait_until

GRAPH = Graph().add_node("a", run="true")


def test_a_client_submits_after_the_server_has_closed_its_idle_connection(fleet):
    first = fleet.client.submit(GRAPH)
    with fleet.redis.client() as other:
        assert other.client_kill_filter(_type="normal") > 0
    second = fleet.client.submit(GRAPH)
    assert {status.run for status in fleet.client.runs()} == {first.id, second.id}


def test_a_client_reads_at_its_first_try_after_the_server_has_restarted(fleet):
    assert fleet.client.runs() == []
    fleet.redis.restart()
    assert fleet.client.runs() == []


def test_a_client_keeps_a_connection_that_works(fleet):
    channel = fleet.client.session.channel
    assert channel.one("CLIENT", "ID") == channel.one("CLIENT", "ID")


def test_a_limit_of_no_runs_lists_none(fleet):
    fleet.client.submit(GRAPH)
    assert fleet.client.runs(0) == []


def test_a_holder_is_not_listed_as_its_own_waiter_by_a_digest_from_before_its_grant(fleet):
    running(fleet.start(1), gated(mutex="db"))
    fleet.leader().kill()
    wait_until(lambda: fleet.processes[0].poll() is not None)
    session, run = fleet.client.session, fleet.client.run()
    stale = Digest([Waiting(Demand(mutexes=("db",)), 1, "a")])
    session.channel.one("HSET", session.keys.run(run.id).meta, "digest", encode(stale))
    (lock,) = fleet.client.locks()
    assert (lock.holder.task, lock.waiters) == ("a", [])
