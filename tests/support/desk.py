"""A real server and real workers, with the test in the dispatcher's place."""

import itertools
import json

import msgspec

from dagdispatch.state.codec import encode
from dagdispatch.state.logs import read_output
from dagdispatch.state.messages import Report
from dagdispatch.state.rq import JOB_PREFIX
from dagdispatch.state.server import Server
from tests.support.one_slot import payload
from tests.support.waiting import wait_until


class Desk:
    def __init__(self, fleet):
        fleet.quick_clocks(0.2)
        fleet.env["DAGDISPATCH_SHARED_DIR"] = f"{fleet.folder}/runs"
        self.fleet, self.folder = fleet, fleet.folder
        self._tokens = (f"token{number}" for number in itertools.count())
        server = Server(fleet.url)
        self.keys, self.channel = server.keys, server.channel()
        self.channel.one("HSET", self.keys.meta, "server", self.channel.server_id)

    def worker(self, *options):
        return self.fleet.worker(1, *options)

    def rq_worker(self, *options):
        return self.fleet.spawn("rq.cli", "worker", "--url", self.fleet.url, *options)

    def offer(self, *tasks, **options):
        """Queue a job, and give its token."""
        keys, token = self.keys, next(self._tokens)
        job = encode(payload(token, tasks, **options))
        self.channel.call(
            ("HSET", keys.jobs, token, "{}"),
            *keys.rq.enqueue(token, "default", keys.run("run").meta, "plain", job, listed=True),
            ("RPUSH", keys.claimable("default"), JOB_PREFIX + token),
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
        (outcome,) = wait_until(lambda: self.final_report(token)).outcomes
        return outcome

    def run(self, task, **options):
        return self.outcome(self.offer(task, **options))

    def output(self):
        return read_output(self.channel, self.keys.run("run"), "t0", 1).head
