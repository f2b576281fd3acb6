import pytest

from dagdispatch import InvalidGraphError


def problems_of(read, text, **others):
    with pytest.raises(InvalidGraphError) as raised:
        read(text, **others)
    return raised.value.problems
