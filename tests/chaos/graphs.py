"""Random graphs that use every feature, each with what must be true of its marks."""

import json

from dagdispatch import Graph, load
from tests.chaos.tasks import PERIOD, SHELL, SIZES, STARTS

ITEMS = [1, 2, 3]
WORK = "tests.chaos.tasks:work"
BRISK = "tests.chaos.tasks:brisk"
CACHED = "cached"
UNMARKED = (CACHED, "pick", "memo")
SCHEDULED = "scheduled"
SPARED = "spared"
"""A queue whose worker meets only the server's faults. Of a start that both the server and its
worker have lost, nobody can know."""
COPIES = {"copy": "source", "each": "source", "memo": "pick", "locked23": "locked11"}
"""Each task whose result must be that of another."""


def _task(needs=(), *, mutex=(), build=False, memory=0, args=None, **keys):
    holds = dict.fromkeys(mutex, 1)
    task = {"call": WORK, "dependsOn": list(needs), "mutex": list(mutex)}
    if build:
        task["category"], holds["build"] = "build", 1
    if memory:
        task["resources"], holds["memory"] = {"memory": memory}, memory
    return task | {"args": {"holds": holds} | (args or {})} | keys


def _ordinary(random, earlier):
    return _task(
        random.sample(earlier, min(len(earlier), random.randint(0, 2))),
        mutex=[name for name in ("db", "cdn") if random.random() < 0.25],
        build=random.random() < 0.4,
        memory=random.choice([0, 0, 1, 3]),
        args={"seconds": random.choice([0, 0.02, 0.1]), "fails_first": random.random() < 0.1},
        retries=1,
        retryDelay=0.05,
    )


def make(random, folder):
    """A graph, and for each task that leaves marks, those whose end must come before its start."""
    tasks = {}
    for number in range(12):
        tasks[f"t{number}"] = _ordinary(random, list(tasks))

    def some():
        return [f"t{random.randrange(12)}"]

    gate = some()
    tasks |= {f"tiny{n}": _task([f"tiny{n - 20}"] if n >= 20 else gate) for n in range(60)}
    for name, limit in {"locked": {"mutex": ["db"]}, "capped": {"build": True}}.items():
        for n in range(24):
            needs = [f"{name}{n - 12}"] if n >= 12 else gate
            reads = {"result": f"${{{{ results.{needs[0]} }}}}" if n >= 12 else n}
            tasks[f"{name}{n}"] = _task(needs, args=reads, call=BRISK, **limit)
    tasks |= {f"rated{n}": _task(some(), category="api") for n in range(3)}
    for n in range(5):
        requests = {"gpu": random.choice([1, 1, 2]), "disk": random.choice([1, 3])}
        args = {"seconds": random.choice([0.05, 0.5]), "placed": True}
        tasks[f"placed{n}"] = _task(gate, requests=requests, args=args, mutex=["cdn"] * (n == 0))
    tasks |= {
        "shell": {"run": SHELL, "mutex": "cdn", "dependsOn": some()},
        "list": _task(some(), args={"result": ITEMS}),
        "each": _task(["list"], build=True, forEach="list", args={"result": "${{ item }}"}),
        "child": {"graph": "child.json", "dependsOn": some()},
        "external": {"external": True, "dependsOn": some()},
        "pick": {"call": "random:randrange", "args": [3]},
        "memo": _task(["pick"], args={"result": "${{ results.pick }}"}, cache={}),
        CACHED: _task(cache={"inputs": ["child.json"]}),
    }
    tasks["last"] = _task([name for name in tasks if name not in UNMARKED], mutex=["db"])
    child = {"a": _task(mutex=["db"]), "b": _task(["a"])}
    document = {
        "caps": {"build": SIZES["build"]},
        "budgets": {"memory": SIZES["memory"]},
        "rates": {"api": "20/s"},
        "tasks": tasks,
    }
    (folder / "child.json").write_text(json.dumps({"tasks": child}))
    (folder / "graph.json").write_text(json.dumps(document))
    return load(folder / "graph.json"), _needs(tasks)


def lingering():
    """Graphs whose one task holds a limit until the calm, so that every fault meets a holder."""
    for limit, keys in (("slow", {"mutex": ["slow"]}), ("solo", {"category": "solo"})):
        args = {"holds": {limit: 1}, "lingers": True}
        yield Graph(caps={"solo": 1}).add_node(limit, call=WORK, args=args, **keys), {limit: []}


def scheduled(folder):
    """Like `make`, for the schedule. Its runs compete with the others for their limits."""
    tasks = {"a": _task(mutex=["db"]), "b": _task(["a"], mutex=["cdn"]), "once": _once()}
    (folder / f"{SCHEDULED}.json").write_text(json.dumps({"tasks": tasks}))
    return load(folder / f"{SCHEDULED}.json"), {"a": [], "b": ["a"], "once": []}


def ordered(folder, name):
    """For a backfill, and for its follower."""
    tasks = {
        "a": _task(args={"of": name}),
        "publish": _task(["a"], inOrder=True, args={"of": name}),
    }
    (folder / f"{name}.json").write_text(json.dumps({"tasks": tasks}))
    return load(folder / f"{name}.json")


def _once(needs=(), **keys):
    return _task(needs, args={"once": True}, onLost="fail", queue=SPARED, **keys)


def story(folder, rate):
    """Its second half waits for a gate, so that a fault can have the server forget just that."""
    source = {"result": "${{ results.source }}"}
    tasks = {
        "source": {"call": "random:sample", "args": [[*range(1000)], 2]},
        "pick": {"call": "random:randrange", "args": [3]},
        "gate": _task(args={"gated": True}),
        "copy": _task(["source", "gate"], args=source),
        "memo": _task(["pick", "gate"], args={"result": "${{ results.pick }}"}, cache={}),
        "each": _task(["copy"], args={"result": "${{ item }}"}, forEach="copy"),
        "items": _once(["copy"], forEach="copy"),
        "child": {"graph": "once.json", "dependsOn": "copy", "when": "results.copy"},
        "rated": _task(
            ["gate"], args={"rated": True}, category=rate, forEach=[0] * 4, queue=SPARED
        ),
    }
    document = {"name": "story", "rates": {rate: f"{STARTS}/{PERIOD}s"}, "tasks": tasks}
    (folder / "once.json").write_text(json.dumps({"tasks": {"once": _once()}}))
    (folder / "story.json").write_text(json.dumps(document))
    needs = {"gate": [], "copy": ["gate"], "items[1]": ["copy"], "child/once": ["copy"]}
    return load(folder / "story.json"), needs


def _needs(tasks):
    members = {"each": [f"each[{n}]" for n in range(len(ITEMS))], "child": ["child/a", "child/b"]}
    needs = {
        member: [each for need in task["dependsOn"] for each in members.get(need, [need])]
        for name, task in tasks.items()
        for member in members.get(name, [name])
        if name not in UNMARKED
    }
    needs["child/b"].append("child/a")
    return needs
