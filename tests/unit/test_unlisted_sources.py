"""What a task rests on though its graph does not say so: imported code, and a package index."""

import pytest

from dagdispatch.caching import scripts
from dagdispatch.caching.digests import Digests
from dagdispatch.caching.disks import Files
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.package_index import index_for_uv


def test_each_of_many_modules_imported_over_several_lines_is_found(tmp_path, monkeypatch):
    names = [f"m{number}" for number in range(300)]
    (tmp_path / "p").mkdir()
    for name in names:
        (tmp_path / "p" / f"{name}.py").touch()
    lines = "".join(f"    {name},  # a (short) remark\n" for name in names)
    (tmp_path / "s.py").write_text(f"from p import (\n{lines})\nfrom p import a, \\\n  last\n")
    files = Files(str(tmp_path), Digests())
    found, _ = scripts.started_by("python s.py", files, "")
    assert all(found.get(f"p/{name}.py") for name in names) and "p/last.py" in found
    monkeypatch.setattr(scripts, "_MOST_SCRIPTS", 200)
    with pytest.raises(OSError, match="more than 200 scripts"):
        scripts.started_by("python s.py", files, "")


def test_requirements_come_from_the_index_that_pip_is_set_to(tmp_path):
    file = tmp_path / "pip.conf"
    file.write_text(
        "[global]\nindex-url = file:///general\nno-index = yes\n[install]\n"
        f"index_url = file:///ours\nfind-links =\n  {tmp_path}\n  {tmp_path}/missing\n"
    )
    given = {"PIP_CONFIG_FILE": str(file)}
    variables, flags = index_for_uv(given)
    assert (variables["UV_INDEX_URL"], variables["UV_FIND_LINKS"]) == (
        "file:///ours",
        str(tmp_path),
    )
    assert flags == ["--no-index"]
    assert index_for_uv(given | {"PIP_INDEX_URL": "file:///b"})[0]["UV_INDEX_URL"] == "file:///b"
    variables, flags = index_for_uv(given | {"UV_DEFAULT_INDEX": "file:///c"})
    assert "UV_INDEX_URL" not in variables and not flags
    file.write_text("index-url = file://me:hunter22@/ours")
    with pytest.raises(TaskError, match=r"pip\.conf is malformed$"):
        index_for_uv(given)
