"""External tasks: a decision is made once, for one build, and in time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dagdispatch import Graph, RefusedError
from dagdispatch.state.messages import Command
from tests.support.waiting import wait_until

RELEASE = (
    Graph()
    .add_node("build", run="echo build >> done")
    .add_node("approve", external=True, depends_on="build")
    .add_node("deploy", run="echo deploy >> done", depends_on="approve")
)
GATE = Graph().add_node("approve", external=True).add_node("deploy", depends_on="approve")


@pytest.mark.parametrize(("first", "second"), [("failed", "success"), ("success", "failed")])
def test_of_two_answers_sent_while_no_dispatcher_runs_the_first_stands(fleet, first, second):
    run, runs = fleet.client.submit(GATE), fleet.client.session.runs
    answers = [
        Command(state, run.id, "mark", ["approve"], state=state) for state in (first, second)
    ]
    for answer in answers:
        runs.send(answer)
    fleet.dispatcher()
    accepted, refused = (runs.reply(answer, 30) for answer in answers)
    assert (accepted.refusal, "has already ended" in refused.refusal) == (None, True)
    assert run.wait(30).state == first
    run.mark("approve", second, force=True)
    assert run.wait(30).state == second


def test_of_two_answers_at_once_one_is_refused(fleet):
    fleet.dispatcher()
    run = fleet.client.submit(GATE)
    with ThreadPoolExecutor() as threads:
        sent = {s: threads.submit(run.mark, "approve", s) for s in ("success", "failed")}
    assert [s for s, answer in sent.items() if not answer.exception()] == [run.wait(30).state]


def test_a_claim_is_ended_only_with_its_token_or_by_force(fleet):
    fleet.dispatcher()
    run = fleet.client.submit(Graph().add_node("scan", external=True, mutex="m"))
    run.claim(wait=30)
    with pytest.raises(RefusedError, match="--token"):
        run.mark("scan", "failed")
    assert "--token TOKEN" in str(run.why("scan"))
    assert [lock.holder.task for lock in fleet.client.locks()] == ["scan"]
    assert fleet.cli("mark", "scan", "failed", "--run", run.id, "--force").returncode == 0
    assert run.wait(30).state == "failed"


def test_a_new_build_needs_a_new_approval(fleet):
    run = fleet.start().client.submit(RELEASE)
    run.mark("approve", "success", wait=30)
    run.wait(30)
    assert run.retry("build") == 3
    wait_until(lambda: run.why("approve").reasons[-1].kind == "external")
    assert (fleet.folder / "done").read_text().split() == ["build", "deploy", "build"]
    run.mark("approve", "success")
    assert run.wait(30).state == "success"
    assert (fleet.folder / "done").read_text().split() == ["build", "deploy"] * 2


@pytest.mark.parametrize("claimed", [False, True])
def test_an_external_task_times_out_from_when_it_was_ready_whoever_leads(fleet, claimed):
    first = fleet.dispatcher()
    graph = Graph().add_node("go", external=True)
    graph = graph.add_node("a", external=True, depends_on="go", timeout=2, mutex="m")

    def made_ready():
        """None if it timed out before it could be claimed."""
        run = fleet.client.submit(graph)
        run.mark("go", "success")
        return run if not claimed or run.claim(wait=30) else None

    run = wait_until(made_ready)
    due = wait_until(lambda: run.task("a").notes.due or run.status().ended)
    first.terminate()
    fleet.dispatcher()
    assert run.wait(30).state == "failed"
    assert run.task("a").error == "timed out after 2s"
    assert run.task("go").record.ended + 2 <= due <= run.task("a").record.ended
    assert (fleet.client.locks(), fleet.audit()) == ([], [])


def test_an_external_task_that_timed_out_is_asked_again_while_it_has_retries(fleet):
    fleet.dispatcher()
    keys = {"external": True, "timeout": 0.1, "retries": 2, "retry_delay": 0.01}
    run = fleet.client.submit(Graph().add_node("a", **keys))
    assert (run.wait(30).state, run.task("a").attempts) == ("failed", 3)
    assert run.report().path[0].task == "a"


def test_a_long_retry_delay_is_not_cut_to_the_default_maximum(fleet):
    run = fleet.start().client.submit(
        Graph().add_node("a", run="false", retries=1, retry_delay="30m")
    )
    retry_at = wait_until(lambda: run.task("a").notes.retry_at)
    assert 1800 <= retry_at - run.status().created < 1860
