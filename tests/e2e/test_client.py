"""A client that a long-running program keeps."""

from dagdispatch import Graph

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
