"""A run's webhook is told of its end, by way of a receiver on loopback."""

import json
import queue
import re
import threading
from base64 import b64encode
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from dagdispatch import Graph, InvalidGraphError, load
from dagdispatch.cli import main
from dagdispatch.state.server import Server
from tests.e2e.test_schedules import make_due, rewrite
from tests.support.fleet import ROOT
from tests.support.manual import blocks
from tests.support.waiting import wait_until


class Receiver(ThreadingHTTPServer):
    """Holds each request until the test gives it a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.statuses = [], queue.Queue()
        self.url = f"http://me:s3%40cret@127.0.0.1:{self.server_port}/s3path?token=s3 query"

    def answer(self, *statuses):
        for status in statuses:
            self.statuses.put(status)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "0")
        self.server.requests.append(self)
        self.send_response(self.server.statuses.get(timeout=60))
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST


@pytest.fixture
def receiver(fleet):
    fleet.env["no_proxy"] = "127.0.0.1"
    fleet.quick_clocks()
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        graph = {"name": "hooked", "webhook": server.url, "tasks": {"a": {"run": "false"}}}
        server.file = fleet.folder / "hooked.json"
        server.file.write_text(json.dumps(graph))
        yield server
        server.shutdown()


def owed(fleet):
    return fleet.redis.client().zrange(Server(fleet.url).keys.webhooks, 0, -1)


def test_it_is_sent_until_it_is_taken_and_follows_no_redirect(fleet, receiver):
    receiver.answer(302, 500, 204, 200)
    run = fleet.start().client.submit(load(receiver.file))
    wait_until(lambda: len(receiver.requests) == 3 and not owed(fleet))
    first = receiver.requests[0]
    assert (first.body["run"], first.body["state"]) == (run.id, "failed")
    assert first.headers["Authorization"] == f"Basic {b64encode(b'me:s3@cret').decode()}"
    sent = {(each.path, each.headers["Idempotency-Key"]) for each in receiver.requests}
    assert sent == {("/s3path?token=s3%20query", first.body["id"])}
    log = fleet.leader().log.read_text()
    assert "status 302" in log and "s3" not in log

    run.retry()
    wait_until(lambda: len(receiver.requests) == 4)
    assert receiver.requests[3].body["id"] != first.body["id"]


def test_a_silent_receiver_holds_up_no_run_and_the_next_leader_sends_again(fleet, receiver):
    fleet.start().client.submit(load(receiver.file))
    wait_until(lambda: receiver.requests)
    assert fleet.client.submit(Graph().add_node("b", run="true")).wait(60).state == "success"
    fleet.leader().kill()
    fleet.dispatcher()
    wait_until(lambda: len(receiver.requests) >= 2)
    assert owed(fleet)
    receiver.answer(200, 200, 200)
    wait_until(lambda: not owed(fleet))
    assert len({request.body["id"] for request in receiver.requests}) == 1


def test_it_is_given_up_after_a_day(fleet, receiver):
    notice = dict.fromkeys(("id", "namespace", "run", "name", "key", "state", "reason"), "old")
    delivery = {"url": receiver.url, "notice": notice | {"counts": {}, "created": 1, "ended": 2}}
    fleet.redis.client().zadd(Server(fleet.url).keys.webhooks, {json.dumps(delivery): 0})
    receiver.answer(503)
    dispatcher = fleet.dispatcher()
    wait_until(lambda: not owed(fleet))
    assert len(receiver.requests) == 1 and "Giving up" in dispatcher.log.read_text()
    assert receiver.requests[0].body["event"] == "old" and receiver.requests[0].body["text"]


def test_the_local_host_stays_until_it_is_delivered(fleet, receiver):
    del fleet.env["DAGDISPATCH_REDIS_URL"]
    receiver.answer(500, 500, 500, 200)
    code = "import dagdispatch as d; d.Client().submit(d.load('hooked.json')).wait()"
    (fleet.folder / "submitter.py").write_text(code)
    assert fleet.spawn("submitter").wait(60) == 0
    wait_until(lambda: len(receiver.requests) == 4)


def test_a_local_run_posts_through_the_users_proxy(fleet, receiver):
    del fleet.env["DAGDISPATCH_REDIS_URL"]
    fleet.env |= {"http_proxy": f"http://127.0.0.1:{receiver.server_port}", "no_proxy": "other"}
    receiver.answer(200)
    fleet.cli("submit", "hooked.json")
    wait_until(lambda: receiver.requests)
    assert receiver.requests[0].path.startswith("http://127.0.0.1:")  # Only a proxy gets the host.


def test_an_ending_that_the_server_forgot_is_told_again_with_the_same_id(fleet, receiver):
    fleet.dispatcher()
    run = fleet.client.submit(load(receiver.file))
    checkpoint = fleet.redis.checkpoint()
    fleet.worker(1)
    receiver.answer(200, 200)
    wait_until(lambda: receiver.requests and not owed(fleet))
    fleet.redis.roll_back(checkpoint)
    wait_until(lambda: len(receiver.requests) == 2)
    assert len({request.body["id"] for request in receiver.requests}) == 1
    assert run.task("a").attempts == 1


def test_each_hears_of_its_own_events_with_the_reasons(fleet, receiver):
    receiver.answer(200, 200, 200)
    fleet.env["DAGDISPATCH_WEBHOOK_ONCALL"] = f"http://127.0.0.1:{receiver.server_port}/oncall"
    hooks = [{"name": "oncall", "on": ["late", "skipped"]}, {"url": receiver.url, "on": "failed"}]
    graph = Graph("slow", deadline=0.5, webhook=hooks).add_node("<!here>", external=True)
    client = fleet.client
    client.schedules.add(graph, "@yearly")
    run = client.run(client.schedules.trigger("slow").run)
    make_due(client, "slow", datetime.now(UTC).year)
    fleet.dispatcher()
    wait_until(lambda: len(receiver.requests) == 2)
    run.mark("<!here>", "failed")
    wait_until(lambda: len(receiver.requests) == 3)
    heard = {request.body["event"]: request.body for request in receiver.requests}
    assert [request.path == "/oncall" for request in receiver.requests] == [True, True, False]
    shown = json.loads(next(blocks(ROOT / "docs" / "webhooks.md", "json")).text)
    assert shown.keys() == heard["late"].keys()
    assert "external" in {each["kind"] for each in heard["late"]["waiting"]}
    assert heard["late"]["text"].startswith(f"slow@{run.status().tick} (run {run.id}) is late. ")
    assert run.id in heard["skipped"]["reason"] and heard["skipped"]["run"] is None
    assert heard["failed"]["failures"][0]["task"] == "<!here>" and heard["failed"]["late"]
    assert not any("<!" in body["text"] for body in heard.values())


def test_a_tick_with_no_run_yet_is_told_of_as_late_once(fleet, receiver):
    receiver.answer(*[200] * 9)
    client, year = fleet.client, datetime.now(UTC).year
    keys = {"deadline": 1, "webhook": {"url": receiver.url, "on": "late"}}
    client.schedules.add(Graph("slow", **keys).add_node("a", external=True), "@yearly")
    client.schedules.add(Graph("next", **keys).add_node("a"), after="slow")
    long_ago = {"added": 1.0, "watched": (1.0, datetime(year - 2, 2, 1).timestamp())}
    make_due(client, "slow", year - 1)
    for name in ("slow", "next"):
        rewrite(client, name, overlap="queue", catch_up="all", **long_ago)
        list(client.schedules.fire_due())
    first = client.run(f"slow@{year - 1}")
    late = client.history("next").ticks[:2]
    assert [tick.late for tick in late] == [True, True] and first.id in late[1].note
    said = CliRunner().invoke(main, ["runs", "--state", "late", "--redis-url", fleet.url]).stderr
    assert re.search("next has .* late ticks with no run.*history next.*\nslow has", said), said
    fleet.dispatcher()
    wait_until(lambda: len(receiver.requests) == 3)
    heard = {(e.body["schedule"], e.body["run"]): e.body["text"] for e in receiver.requests}
    assert heard["slow", None].endswith(
        f"is late, and has no run: it is queued behind run {first.id}"
    )
    assert (
        f"follows slow, whose run {first.id} is running. So are 1 after it" in heard["next", None]
    )
    first.mark("a", "success")
    wait_until(lambda: len(client.runs()) == 3)
    deadlines = client.session.keys.deadlines
    wait_until(lambda: not fleet.redis.client().exists(deadlines) and not owed(fleet))
    assert len(receiver.requests) == 3 and all(run.late for run in client.runs())


def test_a_local_run_tells_that_it_is_late(fleet, receiver):
    del fleet.env["DAGDISPATCH_REDIS_URL"]
    receiver.answer(200)
    fleet.env["DAGDISPATCH_WEBHOOK_ME"] = receiver.url
    text = "{deadline: 1ms, webhook: {name: me, on: late}, tasks: {a: {run: 'true'}}}"
    (fleet.folder / "late.yaml").write_text(text)
    assert fleet.cli("submit", "late.yaml").returncode == 0
    assert wait_until(lambda: receiver.requests)[0].body["event"] == "late"


@pytest.mark.parametrize(
    "webhook",
    [
        "{url: 'http://s3cret', name: a}",
        "{url: 'http://s3cret', on: fail}",
        "[ftp://s3cret]",
        "{name: 'http://s3cret'}",
    ],
)
def test_a_bad_one_is_refused_without_being_quoted(read, webhook):
    with pytest.raises(InvalidGraphError, match="webhook") as caught:
        read(f"webhook: {webhook}\ntasks: [{{id: a}}]")
    assert "s3cret" not in str(caught.value)
