"""How long faults take to mend, with the default clocks: `python -m benchmarks.recovery`."""

import io
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial

from benchmarks.stack import Row, running, succeed
from tests.support import faults
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def lost_worker(*, stock: bool) -> Row:
    with running(0) as fleet:
        fleet.dispatcher()
        worker = fleet.stock_worker() if stock else fleet.worker(1)
        faults.running(fleet, faults.gated(mutex=["db"]))
        fleet.worker(1)
        worker.kill()
        began = time.monotonic()
        faults.started(fleet, 2)
        took = time.monotonic() - began
    work = f"kill -9 of {'a bare rq worker' if stock else 'a worker'}, until its task runs again"
    return Row(work, f"{took:.2f} s", target="15 s", met=took <= 15)


def lost_leader(number: signal.Signals, most: float) -> Row:
    with running(1) as fleet:
        first, second = fleet.leader(), fleet.dispatcher()
        wait_until(lambda: "Standing by" in second.log.read_text())
        faults.running(fleet, faults.gated("b", faults.gated(), depends_on=["a"]))
        first.send_signal(number)
        began = time.monotonic()
        first.wait()
        fleet.marks.open("a")
        faults.started(fleet, 2)
        took = time.monotonic() - began
    work = f"{number.name} of the leader, until the next task starts"
    return Row(work, f"{took:.2f} s", target=f"{most:g} s", met=took <= most)


def outage(seconds: float, expected: list[str], *, black_hole: bool) -> Row:
    with running(0) as fleet:
        proxy = Proxy(fleet.redis.port)
        fleet.env["DAGDISPATCH_REDIS_URL"] = proxy.url
        fleet.start(2)
        graph = faults.gated("free", faults.gated("guarded", mutex=["db"]))
        run = faults.running(fleet, graph, "free")
        faults.started(fleet, 2)
        # The worst moment is just before a renewal.
        lease = fleet.client.session.fleet().leases
        wait_until(lambda: fleet.client.session.fleet().leases != lease)
        time.sleep(0.95)
        (proxy.black_hole if black_hole else fleet.redis.kill)()
        time.sleep(seconds)
        (proxy.heal if black_hole else fleet.redis.start)()
        time.sleep(15)
        for task in graph:
            fleet.marks.open(task)
        succeed(run)
        repeated = [task for task, starts in Counter(fleet.marks.started()).items() if starts > 1]
        proxy.close()
    work = f"{'a black hole' if black_hole else 'Redis down'} for {seconds} s: tasks repeated"
    return Row(work, str(repeated), target=str(expected), met=repeated == expected)


def rows() -> Iterator[Row]:
    """The cases mostly wait, so they run side by side."""
    cases = [
        *(partial(lost_worker, stock=stock) for stock in (False, True)),
        partial(lost_leader, signal.SIGKILL, 5),
        partial(lost_leader, signal.SIGTERM, 1),
        *(partial(outage, 7, [], black_hole=hole) for hole in (False, True)),
        *(partial(outage, 20, ["guarded"], black_hole=hole) for hole in (False, True)),
    ]
    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(lambda case: case(), cases)


if __name__ == "__main__":
    with redirect_stdout(io.StringIO()):  # Each fleet prints its logs as it closes.
        table = list(rows())
    for row in table:
        print(f"{row.work}: {row.ours} (target {row.target})")
    sys.exit(not all(row.met for row in table))
