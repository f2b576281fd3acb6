"""The states of a graph's tasks as one immutable value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dagdispatch.errors import RefusedError
from dagdispatch.model.graph import Graph
from dagdispatch.model.rules import RUN
from dagdispatch.model.states import (
    CANCELLED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCESS,
)
from dagdispatch.phrases import quoted
from dagdispatch.planning.progress import Progress
from dagdispatch.planning.ready import check_states, progress_of


def public_states(graph: Graph, progress: Progress) -> dict[str, str]:
    pairs = zip(graph.edges.ids, progress.states, strict=True)
    return {id: PENDING if state == RUN else state for id, state in pairs}


class State(Mapping[str, str]):
    """Each task's state by its id. A transition returns a new value, in O(V + E).

    Tasks that an ending rules out become `blocked` or `skipped` with it.
    """

    __slots__ = ("_graph", "_ready", "_states")

    def __init__(self, graph: Graph, states: Mapping[str, str] | None = None) -> None:
        check_states(graph, states or {})
        progress = progress_of(graph, states or {})
        self._graph = graph
        self._states = public_states(graph, progress)
        self._ready = frozenset(graph.edges.ids[task] for task in progress.ready)

    def start(self, *ids: str) -> State:
        """Tasks whose rules hold begin to run."""
        return self._move(ids, RUNNING, frozenset())

    def succeed(self, *ids: str) -> State:
        """Tasks that are in flight, or could start, end well. So for `fail` and `skip`."""
        return self._move(ids, SUCCESS, IN_FLIGHT)

    def fail(self, *ids: str) -> State:
        return self._move(ids, FAILED, IN_FLIGHT)

    def skip(self, *ids: str) -> State:
        return self._move(ids, SKIPPED, IN_FLIGHT)

    def cancel(self, *ids: str) -> State:
        """Any tasks that have not ended are given up."""
        return self._move(ids, CANCELLED, IN_FLIGHT | {PENDING})

    @property
    def finished(self) -> bool:
        return FINISHED.issuperset(self._states.values())

    def _move(self, ids: tuple[str, ...], state: str, sources: frozenset[str]) -> State:
        for id in ids:
            now = self._states[self._graph[id].id]
            if id not in self._ready and now not in sources:
                now = "waiting for its dependencies" if now == PENDING else now
                raise RefusedError(f"task {quoted(id)} is {now}, so it cannot become {state}")
        return State(self._graph, self._states | dict.fromkeys(ids, state))

    def __getitem__(self, id: str) -> str:
        return self._states[id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __hash__(self) -> int:
        return hash(frozenset(self._states.items()))

    def __repr__(self) -> str:
        return f"State({self._states})"
