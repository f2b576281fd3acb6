"""Plans of published workflows, job shops and files found in the wild."""

import json
from statistics import mean

import pytest

from dagdispatch.manifest.checker import load
from dagdispatch.planning import priority
from dagdispatch.planning.plan import make_plan


def cases(folder):
    expected = json.loads((folder / "expected.json").read_text())
    return [(folder / f"{name}.yaml", values) for name, values in expected.items()]


def test_workflows_have_the_expected_counts_waves_and_critical_paths(shared_data):
    for path, expected in cases(shared_data / "workflows"):
        graph = load(path)
        plan = make_plan(graph)
        assert plan.total == expected["tasks"]
        assert [len(wave) for wave in plan.waves] == expected["wave_sizes"]
        assert plan.max_parallelism == expected["widest_wave"]
        length = pytest.approx(expected["critical_path_seconds"])
        assert plan.critical_path_seconds == length
        assert sum(graph[id].estimate for id in plan.critical_path) == length


def test_no_workflow_plans_worse_than_longest_path_first(shared_data, monkeypatch):
    # More effort only ever keeps a better order, so a little of it is the harder test.
    monkeypatch.setattr(priority, "MOST_STEPS", 10_000)
    for path, expected in cases(shared_data / "workflows"):
        graph = load(path)
        for workers, known in expected["workers"].items():
            plan = make_plan(graph, int(workers))
            assert plan.lower_bound_seconds == pytest.approx(known["lower_bound"])
            assert plan.lower_bound_seconds <= plan.makespan_seconds <= known["critical_path_first"]


def test_job_shops_plan_within_six_percent_of_the_optimum_on_average(shared_data):
    gaps = [
        make_plan(load(path)).makespan_seconds / expected["optimum"] - 1
        for path, expected in cases(shared_data / "jobshop")
    ]
    assert min(gaps) >= 0
    assert mean(gaps) <= 0.06


def test_gralph_files_plan_as_expected(shared_data):
    files = [case for case in cases(shared_data / "wild") if case[0].name.startswith("gralph")]
    assert len(files) == 6
    for path, expected in files:
        plan = make_plan(load(path))
        assert (plan.total, len(plan.completed)) == (expected["tasks"], expected["completed"])
        # The expected waves are levels of dependencies, which take no account of mutexes.
        assert len(plan.levels) == expected["waves"]
        assert max(map(len, plan.levels)) == expected["widest_wave"]
        if path.stem == "gralph-gemini-provider":  # Three holders of a mutex follow one root.
            assert len(plan.waves) == 4
        else:
            assert len(plan.waves) == expected["waves"]
            assert plan.max_parallelism == expected["widest_wave"]
        assert plan.ready == expected["ready_given_completed"]
        assert list(plan.mutexes) == expected["mutexes"]
