import pytest

from dagdispatch import InvalidGraphError
from dagdispatch.model import expansion
from dagdispatch.model.records import Row


def problems_of(read, text, **others):
    with pytest.raises(InvalidGraphError) as raised:
        read(text, **others)
    return raised.value.problems


def members(task, lookup, children):
    _, rows = expansion.members(Row(task, 0), lookup, lambda k: expansion.Child.of(children[k]), 1)
    return [row.task for row in rows]
