"""A real server and real workers, with the test in the dispatcher's place."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from dagdispatch.errors import ServerError
from dagdispatch.store import rq_format
from dagdispatch.store.keys import JOB_PREFIX
from dagdispatch.store.logs import read_output
from dagdispatch.store.messages import Report, encode
from dagdispatch.store.server import Server
from tests.support.one_slot import assignment, until

ROOT = Path(__file__).parents[2]


class Desk:
    def __init__(self, folder: Path, socket: str):
        self.folder = folder
        self.url = f"unix://{socket}"
        self.env = os.environ | {
            "DAGDISPATCH_HEARTBEAT": "0.2",
            "DAGDISPATCH_REDIS_URL": self.url,
            "DAGDISPATCH_SHARED_DIR": f"{folder}/runs",
            "RQ_REDIS_URL": self.url,
            "PYTHONPATH": str(ROOT),
        }
        self._processes = []
        self._tokens = (f"token{number}" for number in itertools.count())
        self.redis = self.start("redis-server", "--port", "0", "--unixsocket", socket, "--save", "")
        server = Server(self.url)
        self.keys, self.channel = server.keys, server.channel()
        self.channel.one("HSET", self.keys.meta, "server", until(self._server_id))

    def _server_id(self):
        try:
            return self.channel.server_id
        except ServerError:
            return None

    def start(self, *command):
        with open(self.folder / "log", "a") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        self._processes.append(process)
        return process

    def worker(self, *options):
        return self.start(sys.executable, "-m", "dagdispatch", "worker", "-j1", *options)

    def rq_worker(self, *options):
        return self.start(sys.executable, "-m", "rq.cli", "worker", *options)

    def offer(self, *tasks, **options):
        """Queue a job, and give its token."""
        keys, token = self.keys, next(self._tokens)
        job = encode(assignment(token, tasks, **options))
        self.channel.call(
            ("HSET", keys.jobs, token, "{}"),
            rq_format.job_call(keys, token, "default", keys.run("run").meta, "plain", job),
            ("RPUSH", keys.rq_queue("default"), JOB_PREFIX + token),
            ("RPUSH", keys.offers("default"), JOB_PREFIX + token),
            ("RPUSH", keys.wake("default"), ""),
        )
        return token

    def final_report(self, token):
        for _, (_, message) in self.channel.one("XRANGE", self.keys.inbox, "-", "+"):
            if json.loads(message)[0] == "report":
                report = msgspec.json.decode(message, type=Report)
                if report.token == token and report.running is None:
                    return report
        return None

    def outcome(self, token):
        (outcome,) = until(lambda: self.final_report(token)).outcomes
        return outcome

    def run(self, task, **options):
        return self.outcome(self.offer(task, **options))

    def output(self):
        return read_output(self.channel, self.keys.run("run"), "t0", 1).head

    def close(self):
        for process in reversed(self._processes):
            if process.poll() is None:
                # A forking rq worker's child would live on.
                children = (
                    psutil.Process(process.pid).children() if "rq.cli" in process.args else []
                )
                for each in (process, *children):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()
        self.channel.close()
