"""Small graphs for the tests of the library and the planner."""

from dagdispatch.model.graph import Graph


def graph_of(base=None, /, **tasks):
    graph = Graph() if base is None else base
    for id, keys in tasks.items():
        graph = graph.add_node(id, **keys)
    return graph


def random_graph(rng, triggers=("all_success",), size=30):
    """No task needs two limited things, so none ever reserves."""
    graph, ids = Graph(caps={"c": 2}), [f"t{at:02}" for at in range(size)]
    rng.shuffle(ids)
    for at, id in enumerate(ids):
        graph = graph.add_node(
            id,
            depends_on=rng.sample(ids[:at], min(at, rng.randint(0, 3))),
            estimate=rng.randint(1, 9),
            weight=rng.choice((0, 0, 0, 1)),
            trigger=rng.choice(triggers) if rng.random() < 0.3 else "all_success",
            **rng.choice(({}, {"mutex": "m"}, {"mutex": "n"}, {"category": "c"})),
        )
    return graph
