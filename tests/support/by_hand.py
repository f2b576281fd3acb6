"""A dispatcher and workers that a test steps by hand, on fakeredis or a real server."""

import secrets
from contextlib import contextmanager

import fakeredis

from dagdispatch import Graph
from dagdispatch.clocks import Clocks
from dagdispatch.dispatcher.leader import Leader
from dagdispatch.model.states import SUCCESS, Outcome
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.messages import Report
from dagdispatch.state.runs import Runs
from dagdispatch.state.server import Server
from dagdispatch.state.stored import RunInfo
from dagdispatch.state.submit import Resumed, new_run_id, store_run
from dagdispatch.state.worker_link import WorkerLink
from tests.support.redis_server import RedisServer

KINDS = ["fakeredis", "real"]
CLOCKS = Clocks(5)
"""Slow enough for no lease to end by itself."""


@contextmanager
def store_on(kind, folder):
    if kind == "fakeredis":
        yield Store(fakeredis.FakeRedis(server=fakeredis.FakeServer()))
        return
    server = RedisServer(folder / "redis")
    try:
        yield Store(server.client())
    finally:
        server.kill()


def one_task(**keys):
    return Graph().add_node("a", run="true", **keys)


class Store:
    def __init__(self, client):
        self.redis = client
        self.server = Server.from_client(client, "default")
        self.keys, self.channel = self.server.keys, self.server.channel()
        self.runs = Runs(self.server, self.channel)
        self.channel.call(("HSET", self.keys.meta, "server", self.channel.server_id))
        self.lead()

    def lead(self):
        """Put a new dispatcher in the place of any other."""
        self.redis.delete(self.keys.leader)
        self.leadership = store = Leadership(self.server, CLOCKS)
        self.leader = Leader(store, store.try_to_lead(), CLOCKS, retention=7 * 86400)
        self.engine = self.leader.engine

    def submit(self, graph, key=None, channel=None):
        info = RunInfo(new_run_id(), "graph", 1.0, graph.settings.limits, key=key)
        return store_run(
            channel or self.channel, self.keys, info, graph, range(len(graph)), Resumed()
        )

    def decide(self, out_of_time=bool):
        """The calls of the dispatcher's next step, not yet sent. The last is its commit."""
        leader = self.leader
        leader._next_upkeep = 0
        leader._entries = self.leadership.exchange([], leader._inbox.last_read, 0)
        leader._slice = lambda: out_of_time
        leader.decide()
        return leader.unsent

    def step(self):
        self.channel.call(*self.decide())

    def settle(self):
        self.step()
        while self.engine.has_work:
            self.step()

    def script(self, name, *args):
        """One of those that the leader sends ahead of a commit."""
        getattr(commit := self.leadership.begin(), name)(*args)
        return commit.scripts[0]

    def worker(self, queues=("default",), slots=1):
        link = WorkerLink(self.server, secrets.token_hex(3), queues, CLOCKS)
        link.heartbeat(slots)
        link.interrupted.wait = lambda _: None  # A refused claim would pause.
        return link

    def queued(self, graph=None):
        """A worker, and a run whose first job waits for it."""
        link, run = self.worker(), self.submit(graph or one_task())
        self.step()
        return link, run

    def state(self, run, task="a"):
        return self.runs.reader.records(run, [task])[0].state

    def job(self):
        ((job, _, _),) = self.engine.jobs()
        return job

    def contents(self):
        read = {
            b"hash": self.redis.hgetall,
            b"list": lambda key: self.redis.lrange(key, 0, -1),
            b"set": self.redis.smembers,
            b"zset": lambda key: self.redis.zrange(key, 0, -1, withscores=True),
            b"stream": self.redis.xrange,
            b"string": self.redis.get,
        }
        lapsing = self.keys.leader.encode()
        return {k: read[self.redis.type(k)](k) for k in self.redis.scan_iter() if k != lapsing}


def success(link, job):
    outcomes = [Outcome(step.task, SUCCESS, 1.0, 2.0, None) for step in job.attempts]
    return Report(job.run, job.token, link.name, outcomes)
