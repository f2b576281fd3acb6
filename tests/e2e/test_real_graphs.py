"""Published workflows and job shops on two workers, judged from the marks that tasks leave."""

from dataclasses import replace

import pytest

from dagdispatch import load
from tests.support.marks import script


@pytest.mark.parametrize("folder", ["workflows", "jobshop"])
def test_every_task_runs_once_after_its_dependencies_and_alone_on_its_mutex(
    fleet, shared_data, folder
):
    fleet.start(2).worker(2)
    files = sorted((shared_data / folder).glob("*.yaml"))
    assert len(files) >= 10
    for file in files:
        graph = load(file)
        # The search for a better order has tests of its own, and would take most of the time.
        graph = graph.with_settings(replace(graph.settings, sorter="critical_path"))
        fleet.marks.path.write_text("")
        assert fleet.client.submit(graph, exec=script()).wait(60).state == "success"
        fleet.marks.assert_each_ran_once_in_order(graph)
        for mutex in {name for task in graph.tasks.values() for name in task.mutex}:
            holders = {task.id for task in graph.tasks.values() if mutex in task.mutex}
            assert fleet.marks.most_at_once(holders.__contains__) == 1
