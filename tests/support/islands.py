"""Workers that see neither the submitter's folder nor each other's: each has a /tmp of its own."""

import shlex
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

from dagdispatch import load
from tests.deploy.tools import lacking
from tests.support.fleet import ROOT, Fleet


@cache
def can_isolate():
    probe = ["unshare", "-rm", "unshare", "-U", "--map-user=1000", "true"]
    return sys.platform == "linux" and not subprocess.run(probe, capture_output=True).returncode


class Islands(Fleet):
    """Only `shared` is seen by all. It has the marks, and may have the storage."""

    def __init__(self, folder, *server_options):
        if not can_isolate():
            lacking("this machine allows no user namespaces")
        super().__init__(folder, *server_options)
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.marks.path = self.marks.path.rename(self.shared / "marks")
        self.env |= {"MARKS": str(self.marks.path), "TMPDIR": "/tmp"}
        del self.env["PYTHONPATH"]

    def island(self, slots=2, *options, mounts=True, sees=None, limit_files=None, env=None):
        """A worker of an ordinary user, in an empty folder. The kernel may forbid it `mounts`."""
        own = self.folder / f"island-{len(self.processes)}"
        (own / "empty").mkdir(parents=True)
        lines = []
        for seen in (
            *([self.shared] if sees is None else sees),
            ROOT,
            Path(sys.prefix),
            Path(sys.base_prefix),
        ):
            if seen.is_relative_to("/tmp"):
                inside = own / seen.relative_to("/tmp")
                inside.mkdir(parents=True, exist_ok=True)
                lines.append(shlex.join(["mount", "--rbind", str(seen), str(inside)]))
        lines += [shlex.join(["mount", "--rbind", str(own), "/tmp"]), "cd /tmp/empty"]
        lines += [] if mounts else ["echo 0 > /proc/sys/user/max_mnt_namespaces"]
        lines += [f"ulimit -f {limit_files // 512}"] if limit_files else []
        lines += ['exec unshare -U --map-user=1000 --map-group=1000 "$@"']
        wrapper = ["unshare", "-rm", "sh", "-ec", "\n".join(lines), "sh"]
        words = "dagdispatch", "worker", "-j", slots, *options
        worker = self._joined(self.spawn(*words, env=env, wrapper=wrapper))
        worker.own = own
        return worker

    def submit(self, folder, graph, files=None, **options):
        """Ship a graph, given as text, with these other files."""
        write(folder, {"graph.yaml": textwrap.dedent(graph), **(files or {})})
        return self.client.submit(load(folder / "graph.yaml"), **{"ship": True} | options)

    def finish(self, folder, graph, files=None, state="success", **options):
        run = self.submit(folder, graph, files, **options)
        assert run.wait(90).state == state, run.overview().failures
        return run


def files_in(folder, but=()):
    """What is under a folder: each path with its bytes and whether it runs, or its link."""

    def describe(path):
        if path.is_symlink():
            return str(path.readlink())
        return None if path.is_dir() else (path.read_bytes(), bool(path.stat().st_mode & 0o100))

    paths = ((path, path.relative_to(folder)) for path in folder.rglob("*"))
    left_out = {"__pycache__", *but}
    return {str(name): describe(path) for path, name in paths if left_out.isdisjoint(name.parts)}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
