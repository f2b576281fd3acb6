"""A real server with real dispatcher and worker processes."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from dagdispatch import Client
from dagdispatch.audit.audit import audit
from tests.support import nursery
from tests.support.environment import inherited
from tests.support.marks import Marks
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


class Fleet:
    """Nothing but the server runs until it is asked for. Processes work in `folder`."""

    def __init__(self, folder, *server_options):
        self.folder = folder
        self.redis = RedisServer(folder / "redis", *server_options)
        self.url = self.redis.url
        self.client = Client(self.url, "default")
        self.marks = Marks(folder / "marks")
        self.processes = []
        self.env = inherited() | {
            "DAGDISPATCH_REDIS_URL": self.url,
            "DAGDISPATCH_HOME": str(folder / "home"),
            "MARKS": str(self.marks.path),
            "PYTHONPATH": str(ROOT),
        }

    def quick_clocks(self, heartbeat=0.25):
        """For processes started from now on: a lease of 3 s, where the default is 12."""
        self.env["DAGDISPATCH_HEARTBEAT"] = str(heartbeat)

    def start(self, slots=2):
        self.dispatcher()
        self.worker(slots)
        return self

    def spawn(self, *words, env=None, wrapper=(), cwd=None):
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("wb") as output:
            command = [*wrapper, sys.executable, "-m", *map(str, words)]
            process = nursery.start(
                command, cwd or self.folder, self.env | (env or {}), output, output
            )
        process.log = log
        self.processes.append(process)
        return process

    def dispatcher(self, *options, env=None):
        return self.spawn("dagdispatch", "dispatcher", *options, env=env)

    def worker(self, slots=2, *options, **how):
        return self._joined(self.spawn("dagdispatch", "worker", "-j", slots, *options, **how))

    def stock_worker(self, *options):
        return self._joined(self.spawn("rq.cli", "worker", "--url", self.url, *options))

    def leader(self):
        """The leading dispatcher's process, once there is one."""

        def find():
            leader = self.client.session.fleet().leader
            alive = [process for process in self.processes if process.poll() is None]
            return leader and next((p for p in alive if p.pid == leader.pid), None)

        return wait_until(find, what="a leader")

    def audit(self, **options):
        """The violations that `dagdispatch doctor` would report."""
        return audit(self.client.session.server, **options)

    def cli(self, *words, **options):
        command = [sys.executable, "-m", "dagdispatch", *map(str, words)]
        return nursery.run(command, **{"cwd": self.folder, "env": self.env} | options)

    def close(self):
        self.client.close()
        for process in self.processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {process.args[2:]}\n{process.log.read_text(errors='replace')}")
        self.redis.kill()

    def _joined(self, process):
        def listed():
            assert process.poll() is None, process.log.read_text()
            return any(w.pid == process.pid for w in self.client.session.fleet().workers.values())

        wait_until(listed, what="the worker to join")
        return process
