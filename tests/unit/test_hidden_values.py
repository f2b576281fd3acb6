"""Mistakes in a `@graph` that would otherwise give a task the wrong value."""

import textwrap

import pytest

from dagdispatch import load
from tests.unit.test_decorators import HEAD, problem


@pytest.fixture
def python(tmp_path):
    def write_and_load(text):
        (tmp_path / "flow.py").write_text(HEAD + textwrap.dedent(text))
        return load(tmp_path / "flow.py")

    return write_and_load


@pytest.mark.parametrize(
    "helper",
    [
        "def flow(): two(helper(one()))\ndef helper(found): return 0 if found is None else found",
        "def flow(): two(helper(one()['k']))\ndef helper(found=0): return found is not None",
        "def flow(): two(helper() is None)\ndef helper(): return one()",
        "def flow(): n = helper(); two(n is None)\ndef helper(): n = one(); two(n); return n",
        "def flow(found): two(found is None)",
    ],
)
def test_a_result_is_not_tested_for_none_by_way_of_a_helper(python, helper):
    assert "with `is`" in problem(python, f"@graph\n{helper}").message


def test_a_helper_may_return_no_task(python):
    assert [*python("""
        def first(wanted):
            if wanted:
                return one()
        def second(wanted): return None if not wanted else one()
        @graph
        def flow(): two(first(True) is None, second(True) is None)
    """)] == ["one", "one-2", "two"]  # fmt: skip


def test_a_list_or_dict_param_is_annotated_only_with_json(python):
    text = "import datetime\n@graph\ndef flow(days: {}): one(days)"
    for hint in ("list[datetime.date]", "dict[int, str]", "dict[str, list[tuple]]"):
        assert f"cannot be of the type {hint}" in problem(python, text.format(hint)).message
    assert [*python(text.format("list[dict[str, int | None]]"))] == ["one"]
