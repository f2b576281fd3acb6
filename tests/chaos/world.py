"""The processes of a chaos run, each behind a proxy of its own, and the faults done to them."""

import secrets
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.chaos.tasks import OFFER
from tests.support.proxy import Proxy

ROLES = ["dispatcher", "dispatcher", "worker", "worker", "worker", "stock"]
_UP = ("slots for", "Leading on", "Standing by")
_UNREACHABLE = 3


class Member:
    def __init__(self, fleet, role):
        self.role = role
        self.proxy = Proxy(fleet.redis.port)
        self._fleet = fleet
        self.spawn()

    def spawn(self):
        words = {
            "dispatcher": ["dagdispatch", "dispatcher", "--redis-url"],
            "worker": ["dagdispatch", "worker", "-j", 3, *OFFER, "--redis-url"],
            "spared": ["dagdispatch", "worker", "-j", 3, "-q", "spared", "--redis-url"],
            "stock": ["rq.cli", "worker", "--url"],
        }[self.role]
        env = {"MEMBER": self.proxy.url, "WORKER": secrets.token_hex(4)}
        self.process = self._fleet.spawn(*words, self.proxy.url, env=env)
        self.doomed = False

    def end(self, number):
        self.doomed = True
        self.process.send_signal(number)

    def revive(self):
        """Start it again if it has ended. Returns a complaint if it should not have."""
        code, log = self.process.poll(), self.process.log
        if code is None:
            return []
        never_up = code == _UNREACHABLE and not any(text in log.read_text() for text in _UP)
        expected = self.doomed or never_up or self.role == "stock"
        self.spawn()
        return [] if expected else [f"a {self.role} exited with {code}: see {log}"]


class World:
    """Each method in `FAULTS` or `RESTARTS` is a fault. Those that last overlap with the next."""

    def __init__(self, fleet, random, clocks, traffic):
        self.fleet, self.random, self.clocks, self.traffic = fleet, random, clocks, traffic
        self.members = [Member(fleet, role) for role in (*ROLES, "spared")]
        self.complaints = []
        self._undo = []

    def tend(self, *, heal=False):
        """End the faults whose time is up, or all of them, and replace what has died."""
        now = float("inf") if heal else time.monotonic()
        due = [undo for until, undo in self._undo if until <= now]
        self._undo = [entry for entry in self._undo if entry[0] > now]
        for undo in due:
            undo()
        for member in self.members:
            self.complaints += member.revive()

    def kill_worker(self):
        self._pick("worker").end(signal.SIGKILL)

    def kill_stock_worker(self):
        self._pick("stock").end(signal.SIGKILL)

    def kill_leader(self):
        self._leader().end(signal.SIGKILL)

    def stop_leader(self):
        self._leader().end(signal.SIGTERM)

    def stop_worker(self):
        """Drain it, and soon after have it hand its tasks back."""
        member = self._pick("worker")
        process = member.process
        member.end(signal.SIGTERM)
        self._after(2, lambda: process.send_signal(signal.SIGTERM))

    def freeze_worker(self):
        self._freeze(self._pick("worker", "stock").process, 26)

    def freeze_leader(self):
        self._freeze(self._leader().process, 16)

    def freeze_server(self):
        process = self.fleet.redis.process
        process.send_signal(signal.SIGSTOP)
        self._pause(14)
        process.send_signal(signal.SIGCONT)

    def drop_connections(self):
        self._pick(*ROLES).proxy.drop()

    def lose_replies(self):
        self._pick(*ROLES).proxy.lose_replies(self.random.randint(1, 5))

    def black_hole(self):
        proxy = self._pick("worker", "dispatcher").proxy
        proxy.black_hole()
        self._after(26, proxy.heal)

    def cut_off_holder(self):
        """For longer than a lease, and with no new fault meanwhile, so that it is surely lost."""
        holder = Path(f"{self.fleet.marks.path}.holder")
        url = holder.exists() and holder.read_text()
        proxy = next((m for m in self.members if m.proxy.url == url), self._pick("worker")).proxy
        self.tend(heal=True)
        proxy.black_hole()
        until = time.monotonic() + 1.4 * self.clocks.lease
        while time.monotonic() < until:
            self.tend()
            time.sleep(0.05)
        proxy.heal()

    def restart_server(self):
        self.fleet.redis.kill()
        self._pause(6)
        self.fleet.redis.start()

    def forget_writes(self):
        """Restart without the last moments of the append-only file, as after a power cut."""
        checkpoint = self.fleet.redis.checkpoint()
        self._pause(6)
        self.fleet.redis.roll_back(checkpoint)

    def forget_a_story(self):
        """The same, around a retry or a mark, fan-outs, a child, a rate and the cache."""
        run = self.traffic.begin_story()
        checkpoint = self.fleet.redis.checkpoint()
        self.traffic.go_on_with(run)
        self.fleet.redis.roll_back(checkpoint)

    def fill_memory(self):
        with self.fleet.redis.client() as client:
            client.config_set("maxmemory", 1)
            self._pause(6)
            client.config_set("maxmemory", 0)

    def cut_storage(self):
        """As when a mount goes. Storage in Redis goes only with that."""
        folder = self.fleet.folder / "storage"
        if folder.exists():
            self._after(26, partial(folder.rename(folder.with_name("away")).rename, folder))

    def fill_storage(self):
        ledger = self.fleet.client.session.storage.ledger
        ledger.set_limit(1)
        self._pause(6)
        ledger.set_limit(0)

    def flush_scripts(self):
        with self.fleet.redis.client() as client:
            client.script_flush()

    def close(self):
        self.tend(heal=True)
        for member in self.members:
            member.proxy.close()

    def _pick(self, *roles):
        return self.random.choice([member for member in self.members if member.role in roles])

    def _leader(self):
        anyone, leader = self._pick("dispatcher"), self.fleet.client.session.fleet().leader
        with suppress(StopIteration):
            return next(m for m in self.members if leader and m.process.pid == leader.pid)
        return anyone

    def _freeze(self, process, most_beats):
        process.send_signal(signal.SIGSTOP)
        self._after(most_beats, lambda: process.send_signal(signal.SIGCONT))

    def _span(self, most_beats):
        return self.random.uniform(0, most_beats) * self.clocks.heartbeat

    def _after(self, most_beats, undo):
        self._undo.append((time.monotonic() + self._span(most_beats), undo))

    def _pause(self, most_beats):
        time.sleep(self._span(most_beats))


FAULTS = {
    World.kill_worker: 6,
    World.kill_stock_worker: 2,
    World.kill_leader: 4,
    World.stop_leader: 2,
    World.stop_worker: 2,
    World.freeze_worker: 4,
    World.freeze_leader: 3,
    World.freeze_server: 1,
    World.drop_connections: 5,
    World.lose_replies: 6,
    World.black_hole: 5,
    World.cut_off_holder: 2,
    World.fill_memory: 1,
    World.cut_storage: 3,
    World.fill_storage: 2,
    World.flush_scripts: 1,
}
"""How often each comes."""
RESTARTS = {World.restart_server: 3, World.forget_writes: 4, World.forget_a_story: 3}
