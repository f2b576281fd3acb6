"""Whether an `inOrder` task's turn has come. The dispatcher asks it, and so does `why`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Final, Literal, NamedTuple

from dagdispatch.manifest.listers import lists_for
from dagdispatch.model.records import possible_owners
from dagdispatch.model.rules import counts_as
from dagdispatch.model.states import FINISHED, PAUSED, PENDING, RUNNING, SKIPPED, SUCCESS
from dagdispatch.state.channel import Channel
from dagdispatch.state.keys import Keys
from dagdispatch.state.runs import Runs
from dagdispatch.state.schedules import LIVE, Schedules
from dagdispatch.state.stored import Origin, RunInfo
from dagdispatch.state.ticks import TickRecord, basis_of

_MOST_SKIPS: Final = 100
"""Further back than so many ticks, only runs that have not ended are looked at."""


class Holdup(NamedTuple):
    tick: int
    kind: Literal["task", "gone", "start", "leader"]
    """The task itself; the tick's run, which is not kept; its start; or a schedule it follows."""
    state: str = PENDING
    name: str | None = None
    """The run, or else the schedule."""
    task: str = ""
    """The same task, or else the one that has not expanded into it."""


class Order:
    """Answers for one moment.

    It reads in the order in which a tick moves on (a leader's ending, the queue, the log), so a
    tick that moves meanwhile is not missed.
    """

    def __init__(self, keys: Keys, channel: Channel, runs: Runs) -> None:
        self._schedules = Schedules(keys, channel)
        self._runs = runs
        self._unheard = {each[:2] for each in self._schedules.endings()}
        self._get = cache(self._schedules.get)
        self._owed = cache(lambda name: entry.schedule.owed if (entry := self._get(name)) else ())

    def holdups(self, info: RunInfo, tasks: Sequence[str]) -> dict[str, Holdup]:
        """What each of these tasks waits for. One whose turn has come is left out.

        One that lists a `forEach`'s files waits as that does, since earlier items may change them.
        """
        rows = self._runs.rows(info.id, [task for task in tasks if ":" in task])
        named = {task: (task in rows and lists_for(rows[task].task)) or task for task in tasks}
        found = self._holdups(info, [*dict.fromkeys(named.values())])
        return {task: found[name] for task, name in named.items() if name in found}

    def _holdups(self, info: RunInfo, tasks: Sequence[str]) -> dict[str, Holdup]:
        """Where the previous tick skipped a task, look further back for one that has not ended."""
        found, origin = dict[str, Holdup](), info.origin
        name, tick = (origin.schedule, origin.previous) if origin else ("", None)
        for skips in count():
            if tick and skips >= _MOST_SKIPS:
                going = entry.schedule.going if (entry := self._get(name)) else ()
                tick = max((each.tick for each in going if each.tick <= tick), default=None)
            if not (tasks and tick):
                break
            coming, record = self._outlook(name, tick)
            if coming:
                holdups, tick = dict.fromkeys(tasks, coming), None
            elif not (record and record.take):
                holdups, tick = {}, self._live_before(name, tick) if record else None
            elif record.run and (kept := self._kept(record.run, tasks)):
                states, origin = kept
                holdups = {
                    task: Holdup(tick, "task", state, record.run, standing)
                    for task, (standing, state) in states.items()
                    if state not in (SUCCESS, SKIPPED)
                }
                tasks = [task for task, (_, state) in states.items() if state == SKIPPED]
                tick = origin.previous if origin else None
            else:
                passed = {*(record.ending.passed if record.ending else ())}
                stuck = [task for task in tasks if record.state != SUCCESS and task not in passed]
                holdups, tick = dict.fromkeys(stuck, Holdup(tick, "gone", record.state)), None
            found |= {t: h for t, h in holdups.items() if not (skips and h.state in FINISHED)}
        return found

    def _kept(
        self, run: str, tasks: Sequence[str]
    ) -> tuple[dict[str, tuple[str, str]], Origin | None] | None:
        """The tasks' `_states` in a run, and its origin. None if the run has been deleted."""
        states = self._states(run, tasks)
        # Read this last. In a run that was deleted meanwhile, every task would seem skipped.
        summaries = self._runs.summaries([run])
        return (states, summaries[0].info.origin) if summaries else None

    def _live_before(self, name: str, tick: int) -> int | None:
        """The latest live tick before this one whose run may not have ended."""
        going = entry.schedule.going if (entry := self._get(name)) else ()
        return max((e.tick for e in going if e.lane == LIVE and e.tick < tick), default=None)

    def _states(self, run: str, tasks: Sequence[str]) -> dict[str, tuple[str, str]]:
        """For each task, the one that stands for it in `run`, and how its state counts.

        That is the task itself, or else an owner that has not expanded. With neither, it is
        skipped.
        """
        lines = {task: [task, *possible_owners(task)] for task in tasks}
        rows = self._runs.rows(run, [*{each for line in lines.values() for each in line}])
        records = dict(zip(rows, self._runs.reader.records(run, [*rows]), strict=True))
        states = {}
        for task, ids in lines.items():
            # An id such as `load/eu` may be a submitted task's own, beside a task `load`.
            is_member = task not in rows or rows[task].group is not None
            owners = [
                each for each in ids[1:] if is_member and each in rows and rows[each].task.expands
            ]
            line = [task, *owners] if task in rows else owners
            nearest = next(iter(line), None)
            if nearest is None or (nearest != task and records[nearest].notes.members is not None):
                states[task] = task, SKIPPED
            else:
                tolerated = any(rows[each].task.allow_failure for each in line)
                states[task] = nearest, counts_as(records[nearest].state, tolerated)
        return states

    def _outlook(
        self, name: str, tick: int, depth: int = 0
    ) -> tuple[Holdup | None, TickRecord | None]:
        """What a run that the tick will get is waiting for, and what the tick has had so far."""
        entry = self._get(name)
        schedule = entry.schedule if entry and depth < _MOST_SKIPS else None
        leaders = {
            each: self._outlook(each, tick, depth + 1)
            for each in (schedule.after if schedule else ())
        }
        own = self._schedules.log(name).get(tick)
        to_catch_up = schedule and schedule.catch_up == "all" and not (own or schedule.paused)
        if schedule and (tick in self._owed(name) or (to_catch_up and tick >= schedule.next)):
            paused = schedule.paused and (tick in schedule.queue or tick in schedule.behind)
            return Holdup(tick, "start", PAUSED if paused else PENDING, name), own
        if not (schedule and leaders) or not all(c or (r and r.take) for c, r in leaders.values()):
            return None, own
        for leader, (coming, record) in leaders.items():
            if (coming and coming.state not in FINISHED) or (record and record.state == RUNNING):
                return Holdup(tick, "leader", name=leader), own
        records = [record for _, record in leaders.values()]
        if all(r and r.ending and r.ending.ended < schedule.added for r in records):
            return None, own
        if basis := basis_of(records):
            unheard = any((leader, tick) in self._unheard for leader in leaders)
            new = unheard and not (own and own.basis == basis)
            return Holdup(tick, "start", name=name) if new else None, own
        for leader, (coming, record) in leaders.items() if own is None else ():
            if coming or (record and record.state != SUCCESS):
                return coming or Holdup(tick, "leader", record.state if record else "", leader), own
        return None, own


def first_in_line(
    behind: Mapping[str, Sequence[str]], infos: Mapping[str, RunInfo]
) -> Iterator[tuple[str, list[str]]]:
    """Of the waiting tasks, by run, those whose previous tick's task is not waiting too."""
    origins = {run: origin for run in behind if (origin := infos[run].origin)}
    waiting = {(e.schedule, e.tick, task) for run, e in origins.items() for task in behind[run]}
    for run, each in origins.items():
        if tasks := [t for t in behind[run] if (each.schedule, each.previous, t) not in waiting]:
            yield run, tasks
