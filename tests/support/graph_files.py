import pytest

from dagdispatch import InvalidGraphError
from dagdispatch.model import expansion
from dagdispatch.model.records import Row


def problems_of(read, text, **others):
    with pytest.raises(InvalidGraphError) as raised:
        read(text, **others)
    return raised.value.problems


def members(task, lookup, children):
    return [row.task for row in expansion.members(Row(task, 0), lookup, children, 1)]
