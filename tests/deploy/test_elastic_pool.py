import os

from dagdispatch import Client, Graph
from tests.deploy.tools import tool
from tests.support.marks import Marks, script, until_opened
from tests.support.waiting import wait_until

NOTE_THE_NETWORK = 'echo "\\"$(readlink /proc/self/ns/net)\\"" > "$DAGDISPATCH_OUTPUT"'


def waves(**sizes):
    """Each wave needs the one before, and its tasks run until the gate of its name opens."""
    graph, before = Graph(), []
    for wave, size in sizes.items():
        ids = [f"{wave}{number}" for number in range(size)]
        for id in ids:
            body = f"{NOTE_THE_NETWORK}\n{until_opened(wave)}"
            graph = graph.add_node(id, run=script(body), depends_on=before)
        before = ids
    return graph


def test_a_run_spreads_over_hosts_that_join_and_leave(network, tmp_path_factory):
    marks = Marks(network.folder / "marks")
    socket = tmp_path_factory.mktemp("redis") / "s"  # The test itself is not on the network.
    server = network.host("redis")
    server.start(tool("redis-server"), "--requirepass", "secret", "--unixsocket", socket)
    wait_until(socket.exists)

    def join(name, *words):
        host = network.host(name)
        host.env |= {"DAGDISPATCH_REDIS_URL": "redis://:secret@redis", "MARKS": marks.path}
        return host.start("dagdispatch", *words), host.output(
            "readlink", "/proc/self/ns/net"
        ).strip()

    def await_starts(count):
        wait_until(lambda: len(marks.started()) >= count, timeout=60, what=f"{count} starts")

    join("dispatcher", "dispatcher")
    graph = waves(a=6, b=6)
    with Client(f"unix://:secret@{socket}", "default") as client:
        run = client.submit(graph)
        first, one = join("one", "worker", "-j", 2)
        await_starts(2)
        (second, two), (_, three) = (join(name, "worker", "-j", 2) for name in ("two", "three"))
        await_starts(6)

        first.terminate()
        second.terminate()
        wait_until(lambda: client.session.fleet().slots()["default"] == 2, what="two to drain")
        marks.open("a")
        assert (first.wait(60), second.wait(60)) == (0, 0)
        await_starts(8)
        _, four = join("four", "worker", "-j", 2)
        await_starts(10)
        marks.open("b")

        assert run.wait(60).state == "success"
        used = [{run.result(f"{wave}{number}") for number in range(6)} for wave in "ab"]
    assert used == [{one, two, three}, {three, four}]
    assert len({one, two, three, four, os.readlink("/proc/self/ns/net")}) == 5
    marks.assert_each_ran_once_in_order(graph)
