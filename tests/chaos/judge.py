"""Judges from the marks alone. It never asks the server."""

from collections import Counter, defaultdict
from datetime import date

from tests.chaos.tasks import FIRST_DAY, PERIOD, STARTS


def judge(marks, needs, succeeded):
    """`needs` gives each run's tasks with their dependencies. Returns what went wrong."""
    faults, ended, fences = [], set(), {}
    for word, text in marks:
        run, task, *rest = *text.split(), ""
        if word == "start":
            faults += [
                f"early start: {run} {task} before {need} had ended"
                for need in needs.get(run, {}).get(task, ())
                if (run, need) not in ended
            ]
        elif word == "end":
            ended.add((run, task))
        elif word == "overlap":
            faults.append(f"overlap on a mutex: {run} {task} found {rest[0]} held")
        elif word == "exceeded":
            faults.append(f"exceeded cap: {run} {task} found no room in {rest[0]}")
        elif word == "overbooked":
            faults.append(f"over the offer: {run} {task} found no room in {rest[0]}")
        elif word == "fence":
            mutex, fence = rest[0], int(rest[1])
            if fence <= fences.get(mutex, 0):
                faults.append(f"fence did not rise: {run} {task} on {mutex}")
            fences[mutex] = fence
    faults += [*_repeats(marks), *_rate(marks), *_ticks(marks), *_order(marks)]
    return faults + [
        f"lost task: {run} succeeded, and {task} never ended"
        for run in succeeded
        for task in needs[run]
        if (run, task) not in ended
    ]


def _repeats(marks):
    """An `onLost: fail` task may start again once for each command that can have come since."""
    asked, answered, starts, before = Counter(), Counter(), Counter(), {}
    for word, text in marks:
        run = text.split()[0]
        asked[run] += word == "asked"
        answered[run] += word == "answered"
        if word == "once":
            if starts[text] > asked[run] - before.setdefault(text, answered[run]):
                yield f"ran twice: {text}"
            starts[text] += 1


def _rate(marks):
    """Each run has a rate of its own. A start is known to lie between two times."""
    by_run = defaultdict(list)
    for run, _, *span in (text.split() for word, text in marks if word == "rated"):
        by_run[run].append([*map(float, span)])
    for run, spans in by_run.items():
        for begin, _ in spans:
            if sum(begin <= low and high < begin + PERIOD - 0.01 for low, high in spans) > STARTS:
                yield f"exceeded rate: {run}"
                break


def _ticks(marks):
    runs = {}
    for run, _, tick in (text.split() for word, text in marks if word == "tick"):
        if runs.setdefault(tick, run) != run:
            yield f"two runs for a tick: {tick}"


def _order(marks):
    """A day may be published again after a fault, but never before the day before it."""
    days = Counter()
    for name, day in (text.split() for word, text in marks if word == "published"):
        number = (date.fromisoformat(day) - FIRST_DAY).days
        if number > days[name]:
            yield f"out of order: {name} published {day}"
        days[name] = max(days[name], number + 1)
