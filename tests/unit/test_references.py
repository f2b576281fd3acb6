import pytest

from dagdispatch import ExpansionError, Graph, Task
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.references import Lookup, expand, holds
from tests.support.graph_files import members

PARAMS = {"n": 3, "on": True, "off": "false", "name": "a b", "raw": "${{ params.n }}"}
LOOKUP = Lookup(PARAMS, item=None, result={"a.b": {"files": [1, [2]]}}.__getitem__)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ({"k": ["${{ params.n }}"]}, {"k": [3]}),
        ("${{params.name}}: ${{ params.on }} ${{ item }}", "a b: true null"),
        ('${{ results["a.b"].files[1] }}', [2]),
        ("${{ params.raw }}", "${{ params.n }}"),
        ("${{ '${{' }} x }}", "${{ x }}"),
    ],
)
def test_references_expand_once_and_whole_values_keep_their_type(template, value):
    assert expand(template, LOOKUP) == value


@pytest.mark.parametrize("path", ["params.x", "params.n.x", 'results["a.b"].files[9]', "env.A"])
def test_a_missing_value_names_its_reference(path):
    with pytest.raises(ExpansionError) as raised:
        expand(f"${{{{ {path} }}}}", LOOKUP)
    assert path in str(raised.value)


@pytest.mark.parametrize(
    ("when", "verdict"),
    [
        ("${{ params.on }}", True),
        ("${{ params.off }}", False),
        ("${{ params.n == 3 }}", True),
        ("${{ params.n }} != 3", False),
        ("params.name == 'a b'", True),
        ("params.on == 1", True),
        ("params.n == true", False),
    ],
)
def test_when_tests_truth_or_equality(when, verdict):
    assert holds(when, LOOKUP) is verdict


def test_each_item_of_a_fan_out_can_run_a_child_graph():
    child = (
        Graph(params={"file": None})
        .add_node("m", run="x", matrix={"n": [1, 2]}, mutex="${{ params.file }}")
        .add_node("sum", run="x", depends_on="m", when="${{ results.m }}")
    )
    top = Graph().add_node("each", for_each=["a", "b"], graph=child, params={"file": "${{ item }}"})
    top = prepare(top)
    children = top.settings.children
    item = members(top["each"], Lookup(), children)[1]
    first, _, total = members(item, lookup_for(item, {}, str), children)
    instances = ["each[1]/m[n=1]", "each[1]/m[n=2]"]
    assert (first.mutex, total.depends_on) == (["b"], instances)
    assert expand("${{ results.m }}", lookup_for(total, {}, str)) == instances


def test_only_a_when_that_reads_the_item_stays_on_the_items():
    for when, kept in (("item.ok", "item.ok"), ("params.on", None)):
        assert members(Task("t", for_each=[1], when=when), LOOKUP, {})[0].when == kept


@pytest.mark.parametrize("items", ["text", [0] * 100_001])
def test_a_fan_out_needs_a_list_within_the_limit(items):
    with pytest.raises(ExpansionError, match="forEach"):
        members(Task("t", for_each="${{ params.x }}"), Lookup({"x": items}), {})
