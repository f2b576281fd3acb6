"""The part of a task's definition that the engine acts on. Tasks that are alike share one."""

from dataclasses import dataclass
from typing import Any, Final

from dagdispatch.errors import UsageError
from dagdispatch.graph.task import Task
from dagdispatch.readiness import plugins
from dagdispatch.readiness.demand import Demand
from dagdispatch.readiness.rules import Rule

TINY: Final = 0.02
"""Tasks that take less than this many seconds are admitted ahead, and in batches."""
BATCH_SECONDS: Final = 0.024


class Pace:
    """How long one kind of task has been taking, and so how many of them make one job."""

    __slots__ = ("batch", "mean", "seen")

    def __init__(self) -> None:
        self.mean = 0.0
        self.seen = 0
        self.batch = 0

    def observe(self, seconds: float, tasks: int) -> None:
        # One very long task must not hide for long that the others are tiny.
        sample = min(seconds / tasks, 10 * TINY)
        self.mean += (sample - self.mean) * (tasks / (tasks + 4) if self.seen else 1)
        self.seen += tasks
        fitting = int(BATCH_SECONDS / max(self.mean, 1e-6))
        self.batch = 0 if self.mean > TINY else max(1, min(fitting, self.seen))


@dataclass(frozen=True, slots=True)
class Policy:
    task: Task
    """Stands for every task that shares this policy; it has none of their personal keys."""
    demand: Demand
    rule: Rule
    acts: bool
    """A worker, or someone outside, has to do something."""
    expands: bool
    pace: Pace
    batchable: bool


_PERSONAL: Final = frozenset(
    {"id", "title", "depends_on", "run", "args", "env", "cwd", "attrs", "matrix", "scope"}
    | {"estimate", "params", "for_each", "cache"}
)
_PLAIN: Final = _PERSONAL - {"estimate", "for_each"} | {"call"}


class Policies:
    """The policies of one run."""

    def __init__(self, pool: str | None) -> None:
        self._pool = pool
        self.plugins = plugins.SHARED
        self.problem: str | None = None
        """Why the run cannot go on: it names a rule that is not registered here."""
        self._known: dict[object, Policy] = {}
        self._paces: dict[object, Pace] = {}

    def of(self, task: Task) -> Policy:
        keys = vars(task)
        signature: tuple[Any, ...] = (task.call, not task.run)
        if not keys.keys() <= _PLAIN:
            signature += (repr(self._shared(task)), self._slow(task), task.for_each is None)
        policy = self._known.get(signature)
        if policy is None:
            policy = self._known[signature] = self._make(task)
        return policy

    def _make(self, task: Task) -> Policy:
        alone = task.external or task.finally_ or task.on_lost == "fail" or self._slow(task)
        return Policy(
            task=Task.of(self._shared(task) | {"id": ""}),
            demand=Demand.of(task, self._pool),
            rule=self._rule(task.trigger),
            acts=task.has_action,
            expands=task.expands,
            pace=self._paces.setdefault((task.call, task.category), Pace()),
            batchable=not alone,
        )

    def _rule(self, name: str) -> Rule:
        try:
            return self.plugins.rules[name]
        except UsageError as error:
            self.problem = str(error)
            return plugins.rules["all_done"]

    @staticmethod
    def _shared(task: Task) -> dict[str, Any]:
        return {key: value for key, value in vars(task).items() if key not in _PERSONAL}

    @staticmethod
    def _slow(task: Task) -> bool:
        return (task.estimate or 0) > TINY
