"""What it costs to have 500 slots that do nothing."""

import time
from collections.abc import Iterator

import psutil

from benchmarks.shapes import build
from benchmarks.stack import Row, graph_of, running, succeed
from dagdispatch.state import channel
from tests.support.fleet import Fleet
from tests.support.waiting import wait_until

SLOTS = 500
WINDOW = 10


def _dispatcher_load(fleet: Fleet, slots: str) -> Row:
    leader = psutil.Process(fleet.leader().pid)
    percent = leader.cpu_percent(WINDOW)
    work = f"the dispatcher's use of a core, with {SLOTS} {slots} slots"
    return Row(work, f"{percent:.1f}%", "", "", "under 2%", percent < 2)


def idle() -> Iterator[Row]:
    with running(SLOTS) as fleet:
        client, redis, log = fleet.client, fleet.redis.client(), fleet.folder / "log"
        wait_until(lambda: redis.info()["blocked_clients"] > SLOTS)
        with redis.monitor() as monitor:
            succeed(client.submit(graph_of({"only": []}, log)))
            redis.echo("over")
            claims = 0
            while (command := monitor.next_command()["command"]) != "ECHO over":
                claims += channel.sha("claim") in command
        yield Row(f"slots that one job wakes, of {SLOTS}", str(claims), "", "", "1", claims == 1)
        yield _dispatcher_load(fleet, "idle")
        run = client.submit(graph_of(build("wide", SLOTS), log, (WINDOW + 5) * 1000))
        wait_until(lambda: run.status().counts["running"] == SLOTS)
        time.sleep(1)
        yield _dispatcher_load(fleet, "sleeping")
        succeed(run)
