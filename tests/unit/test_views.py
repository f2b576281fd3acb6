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
