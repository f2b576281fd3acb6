"""`claim` and `mark` can wait for an external task to become ready."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dagdispatch import Graph, load
from dagdispatch.errors import NotFoundError, RefusedError, UsageError, WaitTimeoutError

GATES = Graph().add_node("first", external=True).add_node("then", external=True, depends_on="first")


def test_a_claim_waits_for_a_task_or_the_end_of_the_run(fleet):
    fleet.dispatcher()
    run = fleet.client.submit(GATES)
    assert [each.task for each in run.claim(wait=60)] == ["first"]
    assert fleet.cli("claim", "--run", run.id, "--wait", "100ms").stdout == ""
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(run.claim, wait=60)
        run.mark("first", "success", force=True)
        assert [each.task for each in waiting.result()] == ["then"]
        waiting = threads.submit(run.claim, wait=600)
        run.mark("then", "success", force=True)
        assert waiting.result() == []


def test_a_mark_that_waits_in_vain_changes_nothing(fleet):
    fleet.dispatcher()
    run = fleet.client.submit(GATES.add_node("end", depends_on="then"))
    late = fleet.cli("mark", "then", "failed", "--run", run.id, "--wait", "100ms")
    assert (late.returncode, run.task("then").state) == (1, "pending")
    with pytest.raises(UsageError, match="Only an external task"):
        run.mark("end", "success", wait=60)
    with pytest.raises(UsageError, match="number of seconds"):
        run.mark("then", "success", wait=-1)
    run.mark("first", "failed", wait=60)
    with pytest.raises(RefusedError, match="Blocked by: first"):
        run.mark("then", "success", wait=60)


def test_a_mark_waits_for_a_task_of_a_child_graph_to_appear(fleet):
    fleet.dispatcher()
    (fleet.folder / "child.yaml").write_text("[{id: ask, external: true}]")
    file = fleet.folder / "top.yaml"
    file.write_text("[{id: first, external: true}, {id: sub, graph: child.yaml, needs: first}]")
    run = fleet.client.submit(load(file))
    with pytest.raises(WaitTimeoutError):
        run.mark("sub/ask", "success", wait=0)
    with pytest.raises(NotFoundError):
        run.mark("bus/ask", "success", wait=60)
    run.mark("first", "success")
    run.mark("sub/ask", "success", wait=60)
    assert run.wait(60).state == "success"
