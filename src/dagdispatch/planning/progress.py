"""Which tasks of a graph with no expansions may run, given how others ended.

It is several times quicker than the engine, for the library and for trying orders, and a property
test holds it to the engine. Tasks are numbered as in `Edges`.
"""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, NoReturn, Self

from dagdispatch.model import plugins
from dagdispatch.model.errors import ExpansionError, UnknownResultError
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.graph import Graph
from dagdispatch.model.references import holds
from dagdispatch.model.rules import RUN, TALLY_COLUMN, Tally, decide, needs_patience
from dagdispatch.model.states import FAILED, FINISHED, PENDING, SKIPPED, SUCCESS
from dagdispatch.model.task import Task


def no_result(id: str) -> NoReturn:
    """Stands for the results of a run that has not begun."""
    raise UnknownResultError(f"the result of {id} is not known before a run")


def condition_of(task: Task, graph: Graph) -> bool | None:
    """Whether the task's `when` holds, or None if only a run can tell."""
    try:
        return holds(task.when, lookup_for(task, graph.settings.params, no_result))
    except ExpansionError:
        return None


class Shape(NamedTuple):
    """A graph's edges, and the few tasks that do not simply wait for successes."""

    dependencies: Sequence[Sequence[int]]
    dependents: Sequence[Sequence[int]]
    finals: Collection[int] = ()
    triggers: Mapping[int, str] = MappingProxyType({})
    unwanted: Collection[int] = ()
    """Their `when` is false."""
    tolerated: Collection[int] = ()
    completed: Collection[int] = ()

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """Raises `CycleError`."""
        edges = graph.edges
        edges.order  # noqa: B018
        keys = frozenset({"finally_", "trigger", "when", "allow_failure", "completed"})
        odd = [
            (at, task)
            for at, task in enumerate(graph.tasks.values())
            if not keys.isdisjoint(task.__dict__)
        ]
        return cls(
            edges.dependencies,
            edges.dependents,
            {at for at, task in odd if task.finally_},
            {at: task.trigger for at, task in odd if task.trigger != Task.trigger},
            {at for at, task in odd if condition_of(task, graph) is False},
            {at for at, task in odd if task.allow_failure},
            {at for at, task in odd if task.completed},
        )


class Progress:
    """Follows endings through a graph. Each task whose rule says `RUN` is added to `ready`."""

    def __init__(self, shape: Shape, known: Mapping[int, str] = MappingProxyType({})) -> None:
        """`known` holds the tasks that are in flight or have ended."""
        self.shape = shape
        self.states = [PENDING] * len(shape.dependencies)
        self.ready: list[int] = []
        self.unfinished = len(self.states)
        self._unmet = list(map(len, shape.dependencies))
        self._open_finals = len(shape.finals)
        self._last_stage = not shape.finals
        self._patient = any(
            needs_patience(trigger) and task not in shape.finals
            for task, trigger in shape.triggers.items()
        )
        self._tallies = {
            task: [0, 0, 0, 0] for task in (*shape.finals, *shape.triggers, *shape.unwanted)
        }
        """Kept only where success alone does not settle it. Successes are not counted here."""
        known = {**dict.fromkeys(shape.completed, SUCCESS), **known}
        for task, state in known.items():
            self.states[task] = state
        ended = [task for task, state in known.items() if state in FINISHED]
        for task, unmet in enumerate(self._unmet):
            if not unmet and task not in known:
                self._settle(task, ended)
        self._spread(ended)
        self._begin_last_stage()

    def finish(self, task: int, state: str = SUCCESS) -> None:
        self.states[task] = state
        self._spread([task])
        if not self._last_stage:
            self._begin_last_stage()

    def _spread(self, ended: list[int]) -> None:
        """Tell the dependents of each ended task. `ended` grows by those that this rules out."""
        states, unmet, tallies, shape = self.states, self._unmet, self._tallies, self.shape
        for task in ended:
            column = TALLY_COLUMN[states[task]]
            if column and states[task] == FAILED and task in shape.tolerated:
                column = 0
            for other in shape.dependents[task]:
                unmet[other] = left = unmet[other] - 1
                if column:
                    tallies.setdefault(other, [0, 0, 0, 0])[column] += 1
                if other in tallies:
                    self._settle(other, ended)
                elif not left and states[other] is PENDING:
                    states[other] = RUN
                    self.ready.append(other)
        self.unfinished -= len(ended)
        if not self._last_stage:
            self._open_finals -= sum(task in shape.finals for task in ended)

    def _settle(self, task: int, ended: list[int]) -> None:
        if self.states[task] is not PENDING:
            return
        verdict = self._verdict(task) if task in self._tallies else RUN
        if verdict is not None:
            self.states[task] = verdict
            (self.ready if verdict == RUN else ended).append(task)

    def _verdict(self, task: int) -> str | None:
        shape, unmet, others = self.shape, self._unmet[task], self._tallies[task][1:]
        if not self._last_stage and task in shape.finals:
            return None
        tally = Tally(len(shape.dependencies[task]) - unmet - sum(others), *others)
        trigger = shape.triggers.get(task, Task.trigger)
        patient = self._patient or task in shape.finals
        verdict = decide(trigger, plugins.rules[trigger], tally, unmet, patient=patient)
        return SKIPPED if verdict == RUN and task in shape.unwanted else verdict

    def _begin_last_stage(self) -> None:
        if not self._last_stage and self.unfinished == self._open_finals:
            self._last_stage = True
            ended: list[int] = []
            for task in sorted(self.shape.finals):
                self._settle(task, ended)
            self._spread(ended)
