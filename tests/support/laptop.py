"""A user with no server: a home of their own, and the command line."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support import nursery
from tests.support.environment import inherited
from tests.support.waiting import wait_until


class Laptop:
    def __init__(self, folder, home="home"):
        self.folder = folder
        self.home = folder / home
        self.env = inherited() | {"DAGDISPATCH_HOME": str(self.home)}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, *words, cwd=None, **env):
        """Start Python with these arguments."""
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=cwd or self.folder,
            env=self.env | env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def python(self, *words, code=0, cwd=None, **env):
        done = nursery.run([sys.executable, *map(str, words)], cwd or self.folder, self.env | env)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def cli(self, *words, **options):
        return self.python("-m", "dagdispatch", *words, **options)

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def detach(self, *words, **options):
        return self.cli("submit", *words, "--detach", **options).stdout.strip()

    def tasks(self, run):
        return self.json("status", "--run", run, "--tasks")["tasks"]

    def processes(self):
        """This home's host, server and pools, by kind. A pool's children count as it."""
        found = {"host": [], "server": [], "pool": []}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = process.cmdline()
                if str(self.home) in words:
                    found["host" if "local.host" in " ".join(words) else "pool"].append(process)
                elif process.cwd() == str(self.home / "server" / "data"):
                    found["server"].append(process)
        return found

    def leaders(self, kind):
        """Those of that kind whose parent is not."""
        found = self.processes()[kind]
        return [process for process in found if process.parent() not in found]

    def await_quiet(self):
        wait_until(lambda: not any(self.processes().values()), what="every process to leave")

    def close(self):
        for processes in reversed(self.processes().values()):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
