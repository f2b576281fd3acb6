"""Walks a graph step by step, with the verbs of `graphlib.TopologicalSorter`."""

from collections.abc import Iterable, Mapping

from dagdispatch.admission.admission import Allocation
from dagdispatch.errors import UsageError
from dagdispatch.model.errors import UnknownTaskError
from dagdispatch.model.graph import Graph, Limits
from dagdispatch.model.states import FAILED, RUNNING, SKIPPED, SUCCESS
from dagdispatch.phrases import DEADLOCK, quoted
from dagdispatch.planning.progress import Progress, Shape
from dagdispatch.planning.ready import Amounts, Gate, SorterChoice, library_ranks
from dagdispatch.planning.state import public_states


class Traversal:
    """Hands out each task once, when its rule holds and its mutexes, caps and budgets allow.

    A step costs only the edges that it touches. Use one traversal from one thread at a time.
    """

    def __init__(
        self,
        graph: Graph | Mapping[str, Iterable[str]],
        *,
        caps: Amounts = None,
        budgets: Amounts = None,
        sorter: SorterChoice = None,
    ) -> None:
        self._graph = graph if isinstance(graph, Graph) else Graph.from_mapping(graph)
        self._sorter = sorter
        self._gate = Gate(self._graph, {}, caps, budgets)
        self._gated = bool(caps or budgets) or self._graph.settings.limits != Limits()
        self._allocations: dict[str, Allocation[str]] = {}
        self._at_gate = 0
        self._prepared: Progress | None = None

    def prepare(self) -> None:
        """Check the graph. Raises `CycleError` or `UnknownDependencyError`."""
        if self._prepared is None:
            graph = self._graph
            self._tasks = list(graph.tasks.values())
            self._ids, self._index = graph.edges.ids, graph.edges.index
            self._ranks = library_ranks(graph, self._sorter)
            self._gated = self._gated or any(task.mutex for task in self._tasks)
            self._prepared = Progress(Shape.of(graph))

    def get_ready(self, limit: int | None = None) -> tuple[str, ...]:
        """Tasks that can start now and were not handed out before, the best first."""
        progress = self._progress()
        ready, progress.ready = progress.ready, []
        if self._gated or self._at_gate or limit is not None:
            ready = self._through_gate(ready, limit)
        else:
            ready.sort(key=self._ranks.__getitem__)
        for task in ready:
            progress.states[task] = RUNNING
        return tuple(map(self._ids.__getitem__, ready))

    def done(self, *ids: str) -> None:
        """These tasks, which `get_ready` handed out, have succeeded."""
        self._finish(ids, SUCCESS)

    def fail(self, *ids: str) -> None:
        """They have failed. What that rules out becomes blocked and is never handed out."""
        self._finish(ids, FAILED)

    def skip(self, *ids: str) -> None:
        """They had nothing to do."""
        self._finish(ids, SKIPPED)

    def is_active(self) -> bool:
        """Whether any task has yet to end."""
        return self._progress().unfinished > 0

    __bool__ = is_active

    def states(self) -> dict[str, str]:
        """The state of every task now."""
        return public_states(self._graph, self._progress())

    def _progress(self) -> Progress:
        if self._prepared is None:
            raise UsageError("Call prepare() first.")
        return self._prepared

    def _through_gate(self, ready: list[int], limit: int | None) -> list[int]:
        for task in ready:
            self._gate.add(self._tasks[task], self._ranks[task])
        allocations = {allocation.items[0]: allocation for allocation in self._gate.admit(limit)}
        self._allocations.update(allocations)
        self._at_gate += len(ready) - len(allocations)
        if self._at_gate and not self._allocations and (limit is None or limit > 0):
            raise UsageError(
                f"{DEADLOCK}. Every ready task needs more than its cap or budget allows."
            )
        return [self._index[id] for id in allocations]

    def _finish(self, ids: Iterable[str], state: str) -> None:
        progress = self._progress()
        for id in ids:
            task = self._index.get(id)
            if task is None:
                raise UnknownTaskError(id)
            if progress.states[task] != RUNNING:
                raise UsageError(f"task {quoted(id)} was not handed out, or has already ended")
            if id in self._allocations:
                self._gate.release(self._allocations.pop(id))
            progress.finish(task, state)
