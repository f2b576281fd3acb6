"""Small random graphs that use every feature."""

from dagdispatch.model.graph import Graph, Limits, Rate, Settings
from dagdispatch.model.rules import RULES
from dagdispatch.model.task import Task

CAP, BUDGET, RATE = 2, 8, Rate(2, 1.5)
EARLY = ("one_success", "one_failed", "one_done")
ODDITIES = (
    {"retries": 1, "retry_delay": 0},
    {"retries": 2, "retry_delay": 0.5},
    {"retries": 1, "retry_delay": 2, "retry_on_exit": [2]},
    {"on_lost": "fail"},
    {"skip_on_exit": [2]},
    {"mutex": ["m"]},
    {"mutex": ["m", "n"]},
    {"category": "capped"},
    {"category": "rated"},
    {"resources": {"gb": 3}},
    {"resources": {"gb": 7}},
    {"queue": "other"},
    {"weight": 5},
    {"delay": 1},
)


def random_graph(rng):
    leaf = Graph.of(_tasks(rng, rng.randint(0, 3), []))
    children = {"leaf": leaf, "branch": Graph.of(_tasks(rng, rng.randint(1, 4), ["leaf"]))}
    limits = Limits({"capped": CAP}, {"gb": BUDGET}, {"rated": RATE}, rng.choice((None, None, 2)))
    settings = Settings(limits=limits, children=children)
    tasks = _tasks(rng, rng.randint(0, 12), list(children))
    if rng.random() < 0.3:  # Enough alike tasks to be batched.
        tasks.append(Task("many", call="tasks:work", for_each=[0] * 20, retries=1, retry_delay=0))
    return Graph.of(tasks, settings)


def _tasks(rng, size, children):
    oddness, finals, tasks = rng.choice((0.1, 0.5, 1)), rng.choice((0, 0, 1, 2)), []
    for at in range(size):
        needs = [task.id for task in rng.sample(tasks, min(at, rng.choice((0, 0, 1, 1, 2, 3))))]
        keys = {"depends_on": needs} | _action(rng, children, oddness)
        if at >= size - finals:
            keys |= {"finally_": True, "trigger": "all_done"}
        if rng.random() < 0.3 * oddness:
            keys["trigger"] = rng.choice(list(RULES))
        for key in ("allow_failure", "completed"):
            if rng.random() < 0.12 * oddness:
                keys[key] = True
        # What a task that starts early reads of its dependencies rightly depends on the order.
        source = needs[0] if needs and keys.get("trigger") not in EARLY else None
        if source and rng.random() < 0.2 * oddness:
            keys["when"] = f"${{{{ results.{source}.go }}}}"
        if rng.random() < 0.15:
            items = source and rng.random() < 0.4 and f"${{{{ results.{source}.items }}}}"
            keys["for_each"] = items or list(range(rng.choice((0, 1, 2, 3, 7))))
        tasks.append(Task(f"t{at}", **keys))
    return tasks


def _action(rng, children, oddness):
    roll = rng.random()
    if roll < 0.12 and children:
        return {"graph": rng.choice(children)}
    if roll > 0.95:
        return {}
    keys = {"external": True} if roll > 0.87 else {"call": "tasks:work"}
    for _ in range(3):
        if rng.random() < 0.5 * oddness:
            keys |= rng.choice(ODDITIES)
    if "call" in keys and "on_lost" not in keys and rng.random() < 0.2 * oddness:
        keys |= {"poll": 0.5, "timeout": 2, "ready_timeout": 2}
    return keys
