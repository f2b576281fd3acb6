from dagdispatch.model.records import Record
from dagdispatch.worker.authors import Note, append, drop_stale


def test_a_resumed_run_has_all_files_of_a_task_whose_index_a_kept_one_went_on_to_edit(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    for name in ("index", "first", "second", "third", "stale"):
        (copy / name).touch()
    notes = [
        Note({"a": "failed"}, {b"index", b"first"}),
        Note({"b": "failed"}, {b"second"}, {b"index"}),
        Note({"kept": "success"}, {b"third"}, {b"index"}),
        Note({"c": "failed"}, {b"stale"}, {b"index"}),
    ]
    append(tmp_path / "notes", notes)

    def records(tasks):
        return [Record("success") if task == "kept" else Record() for task in tasks]

    assert drop_stale(str(copy), tmp_path / "notes", records) == notes[:3]
    assert {each.name for each in copy.iterdir()} == {"index", "first", "second", "third"}
