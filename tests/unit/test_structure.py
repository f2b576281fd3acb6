"""The shape of the source. import-linter checks the packages' layers, and this their files."""

import ast
from pathlib import Path

import dagdispatch
from dagdispatch import Graph

SOURCE = Path(dagdispatch.__file__).parent
ONE_DATA_STRUCTURE = [
    [f"dagdispatch.admission.{name}" for name in ("limits", "ready_queues", "wait_lists")]
]


def imports(sources):
    """What each module imports of the others, also inside functions and only for types."""

    def named(text):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, "imports are absolute"
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in sources else node.module for name in whole)

    found = {name: set(named(text)) & sources.keys() for name, text in sources.items()}
    return Graph.from_mapping(found)


def test_no_files_import_each_other_in_a_circle():
    sources = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path.read_text()
        for path in SOURCE.rglob("*.py")
    }
    assert imports(sources).cycles() == ONE_DATA_STRUCTURE


def test_a_circle_through_a_function_or_a_type_is_seen():
    sources = {"p.a": "if TYPE_CHECKING:\n from p import b", "p.b": "def f():\n from p.a import x"}
    assert imports(sources).cycles() == [["p.a", "p.b"]]
