"""A plan as text for people. A large graph gets a summary."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from dagdispatch.phrases import DEADLOCK, counted, duration, printable
from dagdispatch.planning.plan import CRITICAL_PATH, Bottleneck, Plan, Span
from dagdispatch.planning.simulation import OFFERED, SLOTS

LARGE: Final = 50
"""A graph with more tasks gets a summary."""
_SUMMARY_ROWS: Final = 10
_NAMES: Final = 12
_BAR: Final = 40
_LABEL: Final = 32


def describe(plan: Plan) -> str:
    rows = LARGE if plan.total <= LARGE else _SUMMARY_ROWS
    sections = [
        list(_overview(plan)),
        _section("Waves", _waves(plan), rows),
        _section("Order", _order(plan), rows),
        _section("Ready", plan.ready, rows),
        _section("Waiting", _waiting(plan), rows),
        _section("Lock plan", _locks(plan), rows),
        _section("Notes", _notes(plan), LARGE),
        _section(DEADLOCK, _deadlock(plan), rows, colon=""),
    ]
    if not plan.deadlock and plan.timeline:
        sections.append(list(_forecast(plan)))
        if plan.workers and plan.makespan_seconds:
            sections.append(_timeline(plan))
    if plan.total > LARGE:
        sections.append(["This is a summary; --json gives every task."])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _section(title: str, lines: Iterable[str], most: int, colon: str = ":") -> list[str]:
    rest = iter(lines)
    shown = list(islice(rest, most))
    if more := sum(1 for _ in rest):
        shown.append(f"... and {more:,} more")
    return [title + colon, *(f"  {line}" for line in shown)] if shown else []


def _names(ids: Sequence[str], joint: str = ", ") -> str:
    if len(ids) <= _NAMES:
        return joint.join(ids)
    return joint.join([*ids[:5], f"({len(ids) - 6:,} more)", ids[-1]])


def _overview(plan: Plan) -> Iterator[str]:
    done = f" ({len(plan.completed):,} completed)" if plan.completed else ""
    yield f"Total tasks: {plan.total:,}{done}" + (", not final" if plan.open_ended else "")
    yield f"Max parallelism: {plan.max_parallelism:,}"
    if plan.levels != plan.waves:
        widest = max(map(len, plan.levels))
        yield f"Levels, without mutexes or limits: {len(plan.levels):,} (widest {widest:,})"
    if plan.critical_path:
        path = _names(plan.critical_path, " → ")
        yield f"Critical path: {path} ({duration(plan.critical_path_seconds)})"
    else:
        yield "Critical path: none, as nothing is left to run"
    shared = sorted(plan.mutexes.items(), key=lambda pair: -len(pair[1]))
    contended = [f"{name} ({len(ids):,} tasks)" for name, ids in shared if len(ids) > 1]
    yield f"Mutex contention: {_names(contended) or 'none'}"


def _waves(plan: Plan) -> Iterator[str]:
    return (f"Wave {at}: [{_names(wave)}]" for at, wave in enumerate(plan.waves, 1))


def _order(plan: Plan) -> Iterator[str]:
    tasks = plan.graph.tasks
    for at, id in enumerate(plan.order, 1):
        task = tasks[id]
        after = f" (after: {_names(sorted(task.depends_on))})" if task.depends_on else ""
        marks = " [completed]" * task.completed + " [finally]" * task.finally_
        yield f"{at}. {id}{after}{marks}" + (f" - {task.title}" if task.title else "")


def _waiting(plan: Plan) -> Iterator[str]:
    for id, needs in plan.waiting.items():
        last = plan.graph[id].finally_
        yield f"{id} (waiting for: {'all other tasks' if last or not needs else _names(needs)})"


def _locks(plan: Plan) -> Iterator[str]:
    for name, ids in plan.mutexes.items():
        yield f"{name}: {_names(ids)}" + " (sequential)" * (len(ids) > 1)


def _notes(plan: Plan) -> Iterator[str]:
    for ids, note in (
        (plan.open_ended, "Fan out over a result and count as one, so the total is not final"),
        (plan.groups, "Only wait for their members, and are in no wave"),
        (plan.skipped, "Skipped if all else succeeds"),
        (plan.conditional, "Have a `when` that only a run can test; counted as running"),
        (plan.filtered, "Held back by a filter now; counted as running"),
        (plan.cacheable, "May come from the cache; counted as running"),
        ([] if plan.offer else plan.requesting, "Have requests, which count only with --offer"),
        (plan.external, "External: wait for a claim, and take no slot"),
    ):
        if ids:
            yield f"{note}: {_names(ids)}"
    for name, (starts, seconds) in plan.graph.settings.limits.rates.items():
        yield f"Rate {name}: at most {starts:,} starts in {duration(seconds)}"


def _deadlock(plan: Plan) -> Iterator[str]:
    return (f"{id} needs: {needs}" for id, needs in plan.deadlock.items())


def _forecast(plan: Plan) -> Iterator[str]:
    slots = counted(plan.workers or 0, "worker")
    yield (
        f"Finish time with {slots if plan.workers else 'unlimited workers'}: "
        f"{duration(plan.makespan_seconds)} (lower bound {duration(plan.lower_bound_seconds)})"
    )
    tasks = plan.graph.tasks
    if guessed := sum(tasks[span.task].estimate is None for span in plan.timeline):
        yield f"Tasks with no estimate count as one second: {guessed:,} of {len(plan.timeline):,}"
    for at, bottleneck in enumerate(plan.bottlenecks):
        yield f"{'Also by' if at else 'Bound by'}: {_bottleneck(plan, bottleneck)}"


def _bottleneck(plan: Plan, bottleneck: Bottleneck) -> str:
    kind, name, _, saving = bottleneck
    if kind == CRITICAL_PATH:
        return "the critical path; more workers or higher limits would save nothing"
    subject, cure = f"{kind} {name}".strip(), "lifting it"
    if name.startswith(OFFERED):
        subject, cure = f"the {name}", "enough of it"
    if kind == SLOTS:
        subject, cure = "the slots", "enough workers"
    if saving:
        return f"{subject}; {cure} would save {duration(saving)}"
    most = duration(plan.makespan_seconds - plan.critical_path_seconds)
    return f"{subject} together with other limits; lifting them all would save {most}"


def _timeline(plan: Plan) -> list[str]:
    """A bar for each task or, for a large graph, how many run in each tenth of the time."""
    end, spans = plan.makespan_seconds, plan.timeline
    if len(spans) > LARGE:
        return ["Timeline (mean tasks running):", *_activity(spans, end)]
    width = min(_LABEL, max(len(span.task) for span in spans))
    lines = ["Timeline:"]
    for id, start, stop in spans:
        left = min(_BAR - 1, round(start / end * _BAR))
        bar = " " * left + "#" * max(1, round(stop / end * _BAR) - left)
        label = id if len(id) <= width else "..." + id[3 - width :]
        lines.append(f"  {label:<{width}} |{bar:<{_BAR}}| {duration(start)} - {duration(stop)}")
    return lines


def _activity(spans: Sequence[Span], end: float) -> Iterator[str]:
    step = end / _SUMMARY_ROWS
    busy = [0.0] * _SUMMARY_ROWS
    for _, start, stop in spans:
        for row in range(int(start / step), min(int(stop / step) + 1, _SUMMARY_ROWS)):
            busy[row] += (min(stop, (row + 1) * step) - max(start, row * step)) / step
    for row, running in enumerate(busy):
        bar = "#" * round(running / max(busy) * _BAR)
        yield f"  {duration(row * step):>12} |{bar:<{_BAR}}| {running:,.1f}"
