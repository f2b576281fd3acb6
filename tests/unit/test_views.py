from dagdispatch.model.views import Layer
from dagdispatch.storage.trees import FILE, Entry, Tree
from dagdispatch.storage.views import Changes, Memory


def test_a_reset_tasks_files_stay_out_of_a_view_that_reaches_them_after_their_drop():
    memory = Memory()
    memory.remember(
        {
            "old": Layer("", "a", "half"),
            "drop": Layer("", drops=("old",)),
            "new": Layer("drop", "a", "whole"),
        },
        {name: Tree({f"work/{name}": Entry(FILE)}) for name in ("half", "whole")},
    )
    changes = Changes(memory)
    for view in ("new", "new+old"):
        changes.move_to(None, "run", view)
        assert [*changes.versions] == ["work/whole"]


def test_reset_tasks_files_stay_once_a_later_holder_has_edited_one_and_conflict_with_none():
    def tree(**replaces):
        return Tree({f"work/{p}": Entry(FILE, replaces=tuple(r)) for p, r in replaces.items()})

    memory = Memory()
    memory.remember(
        {
            "p": Layer("", "prepare", "p"),
            "a": Layer("p", "one", "a"),
            "b": Layer("a", "two", "b"),
            "k": Layer("b", "kept", "k"),
            "drop": Layer("", drops=("p", "a", "b")),
            "n": Layer("drop", "prepare", "n"),
        },
        {
            "p": tree(input="", stale=""),
            "a": tree(index="", first="", input="p"),
            "b": tree(index="a", second=""),
            "k": tree(index="b"),
            "n": tree(input=""),
        },
    )
    for views in (["k+n"], ["drop+b", "drop+k", "k+n"]):
        changes = Changes(memory)
        for view in views:
            changes.move_to(None, "run", view)
        writers = {path.removeprefix("work/"): [*by] for path, by in changes.versions.items()}
        assert writers == {"index": ["k"], "first": ["a"], "second": ["b"], "input": ["n"]}
