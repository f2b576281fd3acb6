"""`plan`, the library, `why` and the run agree. The real leader is stepped on a real server."""

from random import Random

import pytest

from dagdispatch import Graph, State, get_ready, register_sorter
from dagdispatch.audit.bases import Bases
from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.selection import Selection
from dagdispatch.dashboard.timeline import chart
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.rules import RULES
from dagdispatch.model.states import FINISHED, Outcome
from dagdispatch.planning.plan import make_plan
from dagdispatch.queries.mirror import Mirror
from dagdispatch.queries.why import Explainer
from dagdispatch.session import Session
from dagdispatch.state.messages import Command, Report
from dagdispatch.state.snapshot import RunSnapshot
from dagdispatch.submission.submit import submit
from tests.support.by_hand import store_on

register_sorter("backwards")(lambda task: [-ord(char) for char in task.id])
SORTERS = (None, "backwards", "backwards", "lexical", "file_order", "critical_path")
WORK = {"run": "true"}


@pytest.fixture
def store(tmp_path):
    with store_on("real", tmp_path) as store:
        yield store


def random_graph(rng, depth=0):
    name = f"g{rng.getrandbits(32)}"  # A run is ordered by the times of earlier ones of its name.
    sorter = None if depth else rng.choice(SORTERS)
    graph = Graph(name=name, params={"yes": True, "no": False}, sorter=sorter)
    size, finals = rng.randint(2, 4 if depth else 8), rng.choice((0, 1, 1, 2))
    for at in range(size):
        needs = rng.sample(list(graph), min(at, rng.choice((0, 1, 2, 3))))
        keys = {"depends_on": needs, "weight": rng.choice((0, 0, 1, 2))}
        if depth < 2 and at and rng.random() < 0.25:
            keys["graph"] = random_graph(rng, depth + 1)
        elif not at or rng.random() < 0.9:
            keys |= WORK
        odd = {
            "finally_": (at >= size - finals, True),
            "trigger": (needs and rng.random() < 0.4, rng.choice(list(RULES))),
            "when": (rng.random() < 0.2, rng.choice(("params.yes", "params.no"))),
            "for_each": (rng.random() < 0.2, list(range(rng.randint(0, 3)))),
            "allow_failure": (rng.random() < 0.1, True),
            "completed": (rng.random() < 0.05, True),
        }
        keys |= {key: value for key, (wanted, value) in odd.items() if wanted}
        if keys.get("for_each") and rng.random() < 0.3:
            keys["when"] = "item"
        graph = graph.add_node(f"t{at}", **keys)
    return graph


class OneAtATime:
    """A run on one slot, whose tasks the test ends."""

    def __init__(self, store, graph, **options):
        self.store, self.session = store, Session(store.server)
        self.link = getattr(store, "only_worker", None) or store.worker()
        store.only_worker = self.link
        self.id, _ = submit(self.session, graph, **options)
        self.started = []
        store.settle()

    def tasks(self):
        return Explainer(self.session, self.id).tasks.all()

    def kinds(self, task):
        return [reason.kind for reason in Explainer(self.session, self.id).why(task).reasons]

    def end_next(self, ending="success"):
        """False once the run has ended."""
        if not self.store.engine.job_count:
            return False
        job, _ = self.link.slot(0).exchange(None)
        (task,) = (attempt.task for attempt in job.attempts)
        self.started.append(task)
        snapshot = RunSnapshot(self.session.runs, self.id)
        snapshot.read_records()
        assert not Bases(snapshot).differs(task, job.attempts[0].basis)
        now = self.store.channel.now()
        outcome = Outcome(task, ending, now - 1, now)
        self.link.slot(0).send(Report(job.run, job.token, self.link.name, [outcome]))
        self.store.settle()
        return True

    def finish(self):
        while self.end_next():
            pass

    def retry(self):
        self.store.runs.send(Command(f"retry{len(self.started)}", self.id, "retry"))
        self.store.settle()


def assert_plan_is_the_run(store, graph):
    plan, run = make_plan(prepare(graph), 1), OneAtATime(store, graph)
    run.finish()
    states = {id: view.state for id, view in run.tasks().items()}
    assert run.started == [span.task for span in plan.timeline]
    assert states == {id: "skipped" if id in plan.skipped else "success" for id in plan.order}
    assert plan.critical_path_seconds <= plan.lower_bound_seconds == plan.makespan_seconds
    assert plan.critical_path_seconds == make_plan(prepare(graph)).makespan_seconds
    return run


@pytest.mark.parametrize("seeds", [range(at, 120, 4) for at in range(4)], ids=str)
def test_a_run_starts_and_skips_what_its_plan_says_in_that_order(store, seeds):
    for seed in seeds:
        print("seed", seed)
        assert_plan_is_the_run(store, random_graph(Random(seed)))


def assert_library_and_why_are_the_run(run, graph):
    views, ready = run.tasks(), set(run.store.engine.ready(run.id))
    for id, view in views.items():
        if view.state == "pending":
            (kind,) = run.kinds(id)
            assert (kind == "slots") == (id in ready), (id, kind)
            assert kind in ("slots", "dependencies", "finally", "members")
    children = {view.id: view.task.graph for view in views.values() if view.task.for_each is None}
    graphs = {f"{id}/": graph.settings.children[key] for id, key in children.items() if key}
    for prefix, each in {"": graph, **graphs}.items():
        own = {id: views[prefix + id] for id in each if prefix + id in views}
        # The library is told only what it cannot know: what is under way, and how work ended.
        told = {
            id: "running" if view.state == "pending" else view.state
            for id, view in own.items()
            if view.attempts
            or view.notes.members is not None
            or view.state in ("queued", "success")
        }
        for id, view in own.items():
            if view.state in FINISHED and id not in told:
                assert State(each, told)[id] == view.state, prefix + id
        waiting = {id for id, view in own.items() if view.state == "pending" and id not in told}
        assert not own or set(get_ready(each, told)) == {
            id for id in waiting if prefix + id in ready
        }


@pytest.mark.parametrize("seeds", [range(at, 60, 4) for at in range(4)], ids=str)
def test_through_failures_and_retries_the_library_and_why_say_what_the_run_does(store, seeds):
    for seed in seeds:
        print("seed", seed)
        rng = Random(seed)
        graph = prepare(random_graph(rng))
        run = OneAtATime(store, graph)
        while store.engine.job_count:
            assert_library_and_why_are_the_run(run, graph)
            run.end_next(rng.choices(("success", "failed", "skipped"), (7, 2, 1))[0])
            if rng.random() < 0.1:
                run.retry()
            if rng.random() < 0.2:
                store.lead()
                store.settle()


def parent_of(child):
    return Graph().add_node("sub", graph=child).add_node("after", depends_on="sub", **WORK)


def test_a_skip_inside_a_child_does_not_skip_the_parents_consumer(store):
    child = Graph().add_node("a", when=False, **WORK).add_node("b", depends_on="a", **WORK)
    assert assert_plan_is_the_run(store, parent_of(child)).started == ["after"]


def test_a_childs_finally_task_keeps_its_rule(store):
    last = {"finally_": True, "trigger": "one_failed", "depends_on": "a", **WORK}
    child = Graph().add_node("a", **WORK).add_node("alarm", **last)
    assert assert_plan_is_the_run(store, parent_of(child)).started == ["sub/a", "after"]


def test_a_registered_sorter_orders_the_items_of_a_fan_out(store):
    graph = Graph(sorter="backwards").add_node("a", for_each=[0, 1, 2], **WORK)
    assert assert_plan_is_the_run(store, graph).started == ["a[2]", "a[1]", "a[0]"]


def test_after_a_retry_a_finally_task_waits_for_the_others_again(store):
    graph = Graph().add_node("a", **WORK).add_node("last", finally_=True, **WORK)
    run = OneAtATime(store, graph)
    assert run.end_next("failed") and run.end_next()
    run.retry()
    assert run.kinds("last") == ["finally"]


def test_a_resumed_child_keeps_the_order_of_its_tasks(store):
    child = Graph().add_node("first", **WORK)
    for id, seconds in (("short", 1), ("long", 9), ("middle", 5)):
        child = child.add_node(id, depends_on="first", estimate=seconds, **WORK)
    run = OneAtATime(store, parent_of(child))
    for ending in ("success", "failed", "failed", "failed"):
        run.end_next(ending)
    resumed = OneAtATime(store, parent_of(child), resume=run.id)
    resumed.finish()
    assert run.started[1:] == resumed.started[:3] == ["sub/long", "sub/middle", "sub/short"]


def test_the_timeline_and_the_report_see_one_path_to_a_finally_task(store):
    graph = Graph().add_node("a", **WORK).add_node("b", **WORK)
    run = OneAtATime(store, graph.add_node("last", finally_=True, **WORK))
    run.finish()
    mirror, handle = Mirror(run.session.runs, run.id), RunHandle(run.session, run.id)
    report = handle.report()
    bars = chart(mirror, Selection.of({}), report, handle.overview()).bars
    assert [step.task for step in report.path] == ["b", "last"]
    assert [bar.task for bar in bars if bar.critical] == ["b", "last"]
    assert bars[-1].ready == next(bar.ended for bar in bars if bar.task == "b") > 0


@pytest.mark.parametrize("keys", [{"when": True}, {"for_each": [0]}], ids=str)
def test_a_condition_or_a_fan_out_costs_a_task_nothing_of_its_weight(store, keys):
    graph = Graph().add_node("light", **WORK).add_node("heavy", weight=9, **keys, **WORK)
    assert assert_plan_is_the_run(store, graph).started[-1] == "light"


def test_a_plan_lists_what_the_library_does_around_milestones_and_children():
    chain = Graph.from_mapping({"m1": [], "m2": ["m1"]})
    plan = make_plan(prepare(graph := chain.add_node("a", depends_on="m2", **WORK)))
    assert (plan.ready, plan.waiting) == (get_ready(graph), {"m2": ["m1"], "a": ["m2"]})
    assert make_plan(prepare(Graph().add_node("sub", graph=chain))).makespan_seconds == 2
    child = Graph().add_node("a", finally_=True, **WORK).add_node("b", **WORK)
    assert make_plan(prepare(parent_of(child))).order == ["sub/b", "sub/a", "sub", "after"]


def test_a_failure_that_is_allowed_does_not_keep_a_graph_from_being_planned():
    keys = {"for_each": [{"k": 1}, {}], "when": "item.k", "allow_failure": True}
    assert make_plan(prepare(Graph().add_node("a", **keys, **WORK))).makespan_seconds == 1
