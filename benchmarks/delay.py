"""Throughput when every round trip to Redis takes a millisecond longer."""

import multiprocessing
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from statistics import median

from benchmarks.stack import Row, running, through
from benchmarks.timing import Case, seconds, time_cases
from dagdispatch import Client

ONE_WAY = 0.0005


def _carry(source: socket.socket, sink: socket.socket) -> None:
    under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (parcel := under_way.get())[1]:
                time.sleep(max(0, parcel[0] - time.monotonic()))
                sink.sendall(parcel[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(1 << 18):
            under_way.put((time.monotonic() + ONE_WAY, data))
    under_way.put((0, b""))


def _proxy(listener: socket.socket, port: int) -> None:
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in (near, far), (far, near):
            threading.Thread(target=_carry, args=ends, daemon=True).start()


def delayed() -> Iterator[Row]:
    cases = [Case("wide", 5000), Case("layered", 5000), Case("chain", 1000)]
    with running(0) as fleet, socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = multiprocessing.get_context("spawn").Process(
            target=_proxy, args=(listener, fleet.redis.port), daemon=True
        )
        proxy.start()
        url = fleet.env["DAGDISPATCH_REDIS_URL"] = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        client = Client(url)
        fleet.start().leader()
        trip = median(seconds(client.session.channel.now) for _ in range(200))
        times = time_cases(through(client), cases, fleet.folder, 2)
        proxy.kill()
    for case, taken in zip(cases, times, strict=True):
        work = f"{case.shape} {case.n:,} with 1 ms added to each round trip"
        yield Row(work, f"{case.n / taken:,.0f}/s", f"a round trip took {trip * 1000:.2f} ms")
