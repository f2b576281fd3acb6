"""Each entry of tasks.yaml becomes two tasks: its work, and the merge of that."""

from pathlib import Path

from dagdispatch import Graph, load

agents = Graph("agents", params={"repo": None, "agent": "./agent.py"}, caps={"agent": 3})
for id, entry in load(Path(__file__).with_name("tasks.yaml")).tasks.items():
    shared = {"title": entry.title, "completed": entry.completed}
    agents = agents.add_node(
        id,
        run=["bash", "worktree.sh", "work", id],
        depends_on=[f"merge {each}" for each in entry.depends_on],
        category="agent",
        mutex=entry.mutex,
        attrs=entry.attrs,
        **shared,
    ).add_node(
        f"merge {id}",
        run=["bash", "worktree.sh", "merge", id],
        depends_on=id,
        mutex="merge ${{ params.repo }}",
        **shared,
    )
