"""The files that tell a command about its attempt are kept from one attempt to the next."""

import os

from dagdispatch.worker.command_files import ReusedFile


def test_a_file_is_written_again_only_if_it_would_differ(tmp_path):
    path = tmp_path / "private" / "inputs.json"
    file = ReusedFile(str(path))
    file.write(b'{"a": 1}')
    os.utime(path, (1, 1))
    file.write(b'{"a": 1}')
    assert path.stat().st_mtime == 1

    for left_by_a_task in (b'{"a": 2}', b'{"a": 1} and more', b""):
        path.write_bytes(left_by_a_task)
        file.write(b'{"a": 1}')
        assert path.read_bytes() == b'{"a": 1}'
