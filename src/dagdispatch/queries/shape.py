"""How a run's tasks hang together, and how to fold many into few."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final, NamedTuple

from dagdispatch.model.expansion import joined
from dagdispatch.model.records import Row

MOST_GROUPS: Final = 40
STEPS: Final = 2
NEIGHBOURS: Final = 8
"""The most tasks that one step from a task adds to its neighbourhood."""
_VARYING: Final = re.compile(r"\[.*\]|\d+")


class Group(NamedTuple):
    label: str
    tasks: list[str]


class Shape:
    def __init__(self, rows: Mapping[str, Row]) -> None:
        known = joined(rows)
        self.needs = {task: [n for n in needs if n in rows] for task, needs in known.items()}
        """Dependencies as drawn: an expanded task follows its members."""

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        consumers: defaultdict[str, list[str]] = defaultdict(list)
        for task, needs in self.needs.items():
            for need in needs:
                consumers[need].append(task)
        return dict(consumers)

    @cached_property
    def groups(self) -> list[Group]:
        """Like-named tasks of one wave or, if those are too many, whole waves. Either has no
        cycle."""
        lacking, consumers = (
            {task: len(needs) for task, needs in self.needs.items()},
            self.consumers,
        )
        waves, wave = [], [task for task, count in lacking.items() if not count]
        while wave:  # `graphlib` takes several times as long.
            waves.append(wave)
            wave = []
            for task in waves[-1]:
                for consumer in consumers.get(task, ()):
                    lacking[consumer] -= 1
                    if not lacking[consumer]:
                        wave.append(consumer)
        return _by_name(waves) or _by_wave(waves)

    @cached_property
    def group_edges(self) -> list[tuple[int, int]]:
        place = {task: at for at, group in enumerate(self.groups) for task in group.tasks}
        edges = {(place[need], place[task]) for task, needs in self.needs.items() for need in needs}
        return sorted(edge for edge in edges if edge[0] != edge[1])

    def group_of(self, task: str) -> list[str]:
        return next((group.tasks for group in self.groups if task in group.tasks), [])

    def around(self, task: str, ranked: Callable[[Iterable[str]], list[str]]) -> list[str]:
        """A task with its nearest ancestors and descendants: at each step, those `ranked` first."""
        found = {task: None}
        for links in (self.needs, self.consumers):
            layer = [task]
            for _ in range(STEPS):
                near = {other: None for each in layer for other in links.get(each, ())}
                layer = ranked(other for other in near if other not in found)[:NEIGHBOURS]
                found |= dict.fromkeys(layer)
        return list(found)


def _by_name(waves: Sequence[Sequence[str]]) -> list[Group] | None:
    named: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for depth, wave in enumerate(waves):
        for task in wave:
            named[depth, _VARYING.sub("*", task)].append(task)
        if len(named) > MOST_GROUPS:
            return None
    return [Group(stem, tasks) for (_, stem), tasks in named.items()]


def _by_wave(waves: Sequence[Sequence[str]]) -> list[Group]:
    band, groups = -(-len(waves) // MOST_GROUPS), []
    for first in range(0, len(waves), band):
        last = min(first + band, len(waves))
        label = f"wave {last}" if last == first + 1 else f"waves {first + 1} to {last}"
        groups.append(Group(label, [task for wave in waves[first:last] for task in wave]))
    return groups
