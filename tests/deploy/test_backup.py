"""The steps of "Backing up" in docs/operations.md."""

from dagdispatch import Graph
from tests.deploy.tools import output
from tests.support.fleet import Fleet
from tests.support.marks import script, until_opened
from tests.support.waiting import wait_until


def test_a_run_goes_on_from_a_snapshot_and_repeats_only_what_was_unfinished(fleet, tmp_path):
    graph = Graph().add_node("done", run=script())
    graph = graph.add_node("open", run=script(until_opened("gate")), depends_on="done", mutex="m")
    fleet.quick_clocks()
    run = fleet.start().client.submit(graph)
    wait_until(lambda: "open" in fleet.marks.started())
    (tmp_path / "new/redis").mkdir(parents=True)
    with fleet.redis.client() as server:
        server.config_set("repl-diskless-sync-delay", 0)  # Or the copy starts after 5 s.
    output("redis-cli", "-p", fleet.redis.port, "--rdb", tmp_path / "new/redis/dump.rdb")

    restored = Fleet(tmp_path / "new", "--appendonly", "no")
    try:
        output("redis-cli", "-p", restored.redis.port, "config", "set", "appendonly", "yes")
        restored.marks.open("gate")
        restored.quick_clocks()
        assert restored.start().client.run(run.id).wait(60).state == "success"
        assert restored.marks.started() == ["open"]
    finally:
        restored.close()
