import random

from dagdispatch import Graph, Task, TaskView
from dagdispatch.model.records import Notes, Record
from dagdispatch.queries.tasks import MOST_CAUSES, root_failures


def failed(task):
    return TaskView(Task(task), Record("failed"))


def blocked(task, dependencies, cause):
    return TaskView(
        Task(task, depends_on=dependencies), Record("blocked", notes=Notes(cause=cause))
    )


def causes(views):
    return root_failures({view.id: view for view in views})


def test_causes_are_all_failed_ancestors_whichever_failed_first():
    for seed in range(30):
        rng = random.Random(seed)
        views = [failed(f"f{n}") for n in range(5)]
        for n in range(30):
            views.append(blocked(f"b{n}", [v.id for v in rng.sample(views, 2)], cause="f0"))
        graph = Graph.from_mapping({view.id: view.task.depends_on for view in views})
        rng.shuffle(views)
        for task, found in causes(views).items():
            assert list(found) == sorted(each for each in graph.ancestors(task) if each[0] == "f")


def test_a_long_chain_behind_many_failures_names_the_lexically_first():
    roots = [f"f{n:03}" for n in range(3 * MOST_CAUSES)]
    chain = [blocked(f"b{n}", [f"b{n - 1}"] if n else roots, roots[-1]) for n in range(3000)]
    assert causes([*map(failed, roots), *chain])["b2999"] == tuple(roots[:MOST_CAUSES])


def test_the_recorded_cause_stands_in_for_tasks_that_were_not_read():
    assert causes([failed("near"), blocked("b", ["near", "unread"], "far")]) == {
        "b": ("far", "near")
    }
