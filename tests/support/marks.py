"""Tasks append marks to a file, so that what happened is judged without trusting `status`."""

import os
import time
from collections import Counter
from pathlib import Path


def mark(word, task):
    descriptor = os.open(os.environ["MARKS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(descriptor, f"{word} {task}\n".encode())
    os.close(descriptor)


def marked(seconds=0, result=None):
    """A task for `call`."""
    from dagdispatch import context

    mark("start", context().task_id)
    time.sleep(seconds)
    mark("end", context().task_id)
    return result


def script(body=":"):
    """A task for `run` that does `body` between its marks."""
    note = 'echo "{} $DAGDISPATCH_TASK_ID" >> "$MARKS"'
    return f"{note.format('start')}\n{body}\n{note.format('end')}"


def until_opened(gate):
    """A `body` that waits for `Marks.open(gate)`."""
    return f'until [ -e "$MARKS.{gate}" ]; do sleep 0.02; done'


class Marks:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def open(self, gate):
        Path(f"{self.path}.{gate}").touch()

    def all(self):
        return [tuple(line.split(" ", 1)) for line in self.path.read_text().splitlines()]

    def started(self):
        return [task for word, task in self.all() if word == "start"]

    def ended(self):
        return [task for word, task in self.all() if word == "end"]

    def most_at_once(self, amount=lambda task: 1):
        now = most = 0
        for word, task in self.all():
            now += amount(task) if word == "start" else -amount(task)
            most = max(most, now)
        return most

    def assert_each_ran_once_in_order(self, graph):
        assert Counter(self.started()) == Counter(self.ended()) == Counter(list(graph))
        at = {mark: position for position, mark in enumerate(self.all())}
        for task in graph.tasks.values():
            for dependency in task.depends_on:
                assert at["end", dependency] < at["start", task.id], (dependency, task.id)
