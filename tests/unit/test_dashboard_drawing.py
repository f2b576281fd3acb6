import re
from graphlib import TopologicalSorter
from itertools import combinations, product
from random import Random

import pytest

from dagdispatch.dashboard.labels import told_apart
from dagdispatch.dashboard.layout import HEIGHT, WIDTH, lay_out
from dagdispatch.model.records import Row
from dagdispatch.model.task import Task
from dagdispatch.queries.shape import MOST_GROUPS, Shape


def shape_of(needs, groups=None):
    return Shape(
        {
            task: Row(Task(task, depends_on=list(own)), at, at, (groups or {}).get(task))
            for at, (task, own) in enumerate(needs.items())
        }
    )


@pytest.mark.parametrize("seed", range(30))
def test_boxes_never_overlap_and_every_edge_runs_rightwards_between_its_boxes(seed):
    random = Random(seed)
    count = random.randint(2, 100)
    pairs = [sorted(random.sample(range(count), 2)) for _ in range(random.randint(0, 2 * count))]
    edges = tuple(sorted({(a, b) for a, b in pairs}))
    layout = lay_out(count, edges)

    assert sorted(layout.corners) == list(range(count))
    for x, y in layout.corners.values():
        assert 0 <= x <= layout.width - WIDTH
        assert 0 <= y <= layout.height - HEIGHT
    for (x1, y1), (x2, y2) in combinations(layout.corners.values(), 2):
        assert abs(x1 - x2) > WIDTH or abs(y1 - y2) > HEIGHT
    assert sorted(layout.paths) == list(edges)
    for (a, b), path in layout.paths.items():
        (x1, y1), (x2, y2) = layout.corners[a], layout.corners[b]
        numbers = [int(number) for number in re.findall(r"\d+", path)]
        assert x1 < x2
        assert numbers[:2] + numbers[-2:] == [x1 + WIDTH, y1 + HEIGHT // 2, x2, y2 + HEIGHT // 2]


def test_long_ids_get_labels_that_differ():
    ids = [f"integration[arch=x86_64,os={os},suite=everything]" for os in ("linux", "macos")]
    assert told_apart([*ids, "lint"], 22) == ["integration…linux", "integration…macos", "lint"]
    words = [f"{'a' * 20}{n}{'z' * 20}" for n in range(3)]
    labels = told_apart([f"t[x={x},y={y}]" for x, y in product(words, words)], 22)
    assert len(set(labels)) == 9
    assert max(map(len, labels)) <= 22


def test_like_named_tasks_of_a_wave_are_one_group():
    needs = {"plan": []} | {f"fetch-{n}": ["plan"] for n in range(500)}
    needs |= {f"test[os={os}]": ["fetch-1"] for os in ("linux", "macos")}
    shape = shape_of(needs)
    sizes = [(group.label, len(group.tasks)) for group in shape.groups]
    assert sizes == [("plan", 1), ("fetch-*", 500), ("test*", 2)]
    assert shape.group_edges == [(0, 1), (1, 2)]


def test_a_long_chain_folds_into_few_groups_with_no_cycle():
    shape = shape_of({f"t{n}": [f"t{n - 1}"] for n in range(5000)})
    assert len(shape.groups) == MOST_GROUPS
    assert sum(len(group.tasks) for group in shape.groups) == 5000
    assert shape.group_edges == [(n, n + 1) for n in range(MOST_GROUPS - 1)]


def test_an_expanded_task_is_drawn_after_its_members():
    needs = {"a": [], "child": ["a"], "z": ["child"], "child/x": [], "child/y": ["child/x"]}
    shape = shape_of(needs, {"child/x": "child", "child/y": "child"})
    order = list(TopologicalSorter(shape.needs).static_order())
    assert order == ["a", "child/x", "child/y", "child", "z"]
