"""The dashboard's server, asked without a browser."""

import html
import os
import re
import socket
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import psutil
import pytest

from dagdispatch import Graph
from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard import peers
from dagdispatch.dashboard.app import create_app
from dagdispatch.errors import RefusedError
from dagdispatch.model.seen import seen_of
from dagdispatch.queries.mirror import Mirrors
from dagdispatch.state.schedules import Schedules
from tests.support.marks import until_opened
from tests.support.waiting import wait_until
from tests.support.web import fetch, start_dashboard

FORM = {"Content_Type": "application/x-www-form-urlencoded"}
OURS = {"X-Dagdispatch": "1"}
ONE = Graph().add_node("a", run="true")


def boxes(page):
    return re.findall(r"<title>(.*?): ", page.partition("<main")[2])


def button(page, action):
    return html.unescape(re.search(rf'data-post="([^"]*/{action}\?[^"]*)"', page)[1])


def test_another_address_needs_a_token(fleet):
    done = fleet.cli("dashboard", "--host", "0.0.0.0", "--token", " ", "--port", 0)
    assert done.returncode == 2
    assert "DAGDISPATCH_DASHBOARD_TOKEN" in done.stderr


def test_a_token_guards_all_but_the_health_checks(fleet):
    run = fleet.client.submit(ONE)
    port = start_dashboard(fleet, DAGDISPATCH_DASHBOARD_TOKEN="sésame")
    assert [fetch(port, path).status for path in ("/healthz", "/readyz")] == [200, 200]
    assert fetch(port, f"/runs/{run.id}/cancel", "POST", **OURS).status == 401
    assert fetch(port, "/static/x")[:2] == (404, "Not found.\n")
    assert str(fleet.redis.port) not in fetch(port, "/nothing").text

    def sign_in(token, wanted):
        return fetch(port, "/sign-in", "POST", urlencode({"token": token, "next": wanted}), **FORM)

    assert sign_in("sesame", "/").status == 401
    assert sign_in("sésame", "//elsewhere.example").headers["Location"] == "/"
    headers = sign_in("sésame", "/fleet").headers
    cookie, *flags = headers["Set-Cookie"].split("; ")
    assert headers["Location"] == "/fleet"
    assert {"HttpOnly", "SameSite=Lax"} <= set(flags)
    for path in ("/", "/fleet", "/metrics", f"/runs/{run.id}", f"/runs/{run.id}/log?task=a"):
        assert fetch(port, path).status == 401
        assert fetch(port, path, Authorization="Bearer wrong").status == 401
        assert fetch(port, path, Cookie=f"{cookie}0").status == 401
        assert fetch(port, path, Authorization="Bearer sésame").status == 200
        assert fetch(port, path, Cookie=cookie).status == 200


def test_on_loopback_it_answers_no_other_name_and_says_when_the_server_is_away(fleet):
    port = start_dashboard(fleet)
    for host, status in (("localhost", 200), ("[::1]", 200), ("localhost.example", 403)):
        assert fetch(port, "/", Host=f"{host}:{port}").status == status
    fleet.redis.kill()
    answer = fetch(port, "/")
    assert answer.status == 503
    assert "Cannot reach the server" in answer.text


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_with_no_token_another_user_gets_only_the_metrics(started):
    port = start_dashboard(started)

    def ask(path, user, method="GET"):
        os.seteuid(user)  # A socket belongs to whoever makes it.
        try:
            connection = socket.socket()
        finally:
            os.seteuid(0)
        with connection:
            connection.connect(("127.0.0.1", port))
            connection.sendall(
                f"{method} {path} HTTP/1.0\r\nHost: localhost\r\nX-Dagdispatch: 1\r\n\r\n".encode()
            )
            return int(connection.recv(12).split()[1])

    run = started.client.submit(ONE)
    try:
        for path in ("/", "/runs/latest", f"/runs/{run.id}/log.txt?task=a", "/nothing"):
            assert ask(path, 65534) == 403 != ask(path, 0)
        assert ask(f"/runs/{run.id}/retry", 65534, "POST") == 403
        assert ask("/metrics", 65534) == ask("/healthz", 65534) == 200
    finally:
        started.processes[-1].terminate()


@pytest.mark.parametrize("find", [peers.is_this_user, peers.by_own_processes])
def test_a_connection_is_this_users_only_while_it_is_open(find, monkeypatch):
    # Linux reads its whole table of sockets for each process, and a busy machine has hundreds.
    monkeypatch.setattr(psutil, "process_iter", lambda: map(psutil.Process, (1, os.getpid())))
    with socket.create_server(("127.0.0.1", 0)) as server:
        own = server.getsockname()
        with socket.create_connection(own) as connection:
            peer = connection.getsockname()
            assert find(peer, own[1])
            assert not find(peer, own[1] + 1)
        assert not find(peer, own[1])


def test_actions_come_only_from_the_page_and_approve_only_what_waits_for_it(fleet):
    fleet.dispatcher()
    fleet.leader()
    run = fleet.client.submit(ONE.add_node("gate", external=True).depends_on("gate", "a"))
    web, path = create_app(fleet.client).test_client(), f"/runs/{run.id}"
    for headers in ({}, OURS | {"Sec-Fetch-Site": "same-site"}):
        assert web.post(f"{path}/cancel", headers=headers).status_code == 403
    assert web.get(f"{path}/cancel").status_code == 405
    assert "Access-Control-Allow-Origin" not in web.options(f"{path}/cancel").headers
    cancel = button(web.get(path).text, "cancel")
    for task in ("a", "gate"):
        approve = f"{cancel.replace('cancel', 'approve')}-pending&task={task}"
        assert "is not waiting for approval" in web.post(approve, headers=OURS).text
    assert web.post(f"{path}/cancel", headers=OURS).status_code == 400
    assert web.post(cancel.replace(run.id, "latest"), headers=OURS).status_code == 404
    assert (run.status().state, run.status().counts["pending"]) == ("running", 2)
    assert web.post(cancel, headers=OURS).status_code == 200
    assert run.wait(30).state == "cancelled"


def test_the_dispatcher_refuses_an_approval_of_a_build_that_was_since_replaced(started):
    graph = (
        Graph().add_node("build", run="true").add_node("gate", external=True, depends_on="build")
    )
    run = started.client.submit(graph)

    def seen():
        wait_until(lambda: run.why("gate").reasons[-1].kind == "external")
        header = run.session.runs.summary(run.id).header
        return RunHandle(run.session, run.id, seen=seen_of(header, "pending"))

    for replace in (lambda: run.retry("build"), lambda: run.mark("build", "success", "another")):
        stale = seen()
        replace()
        fresh = seen()
        with pytest.raises(RefusedError, match="changed since you saw it"):
            stale.mark("gate", "success")
    fresh.mark("gate", "success")
    assert run.wait(30).state == "success"


def test_a_bad_link_is_explained(fleet):
    web, run = create_app(fleet.client).test_client(), fleet.client.submit(ONE)
    for path, status, text in (
        ("/nothing", 404, "No such page"),
        ("/runs/zzz", 404, "No such run"),
        (f"/runs/{run.id}?view=pie", 400, "view is one of"),
        (f"/runs/{run.id}?view=tasks&page=-1", 400, "page is a number"),
        (f"/runs/{run.id}/log?task=a&at=x", 400, "at is a number"),
        (f"/runs/{run.id}/log", 404, "has no task"),
        (f"/runs/{run.id}/log?task=a", 200, "0 B"),
        (f"/runs/{run.id}/lines?task=a&after=99", 200, 'data-next="0"'),
        (f"/runs/{run.id}/file?task=a&path=work/../x", 404, "wrote no file"),
        (f"/runs/{run.id}?task=b", 200, "has no task"),
        (f"/runs/{run.id}?task=a&attempt=7", 200, "has no attempt 7"),
        (f"/runs/{run.id}?view=tasks&group=gone&page=9", 200, "0 tasks"),
        (f"/runs/{run.id}?view=timeline", 200, "critical path"),
    ):
        answer = web.get(path)
        assert (answer.status_code, text in answer.text) == (status, True), path


def test_a_large_run_is_grouped_filtered_and_shown_around_its_failure(started):
    fleet = started
    graph = Graph.from_mapping({f"part-{n}": [] for n in range(3000)})
    graph = graph.add_node("bad", run=f"{until_opened('bad')}; false")
    graph = graph.add_node("join", depends_on=[*(f"part-{n}" for n in range(3000)), "bad"])
    run = fleet.client.submit(graph)
    wait_until(lambda: run.status().counts["success"] == 3000)
    fleet.marks.open("bad")  # It ends last, so it is on the critical path.
    run.wait(60)
    web = create_app(fleet.client).test_client()

    def page(query):
        return web.get(f"/runs/{run.id}?{query}").text

    assert sorted(boxes(page(""))) == ["bad", "join", "part-*"]
    assert boxes(page("q=PART-299"))[:2] == ["part-299", "part-2990"]
    around = boxes(page("task=join"))
    assert (around[:2], len(around)) == (["join", "bad"], 9)
    assert re.findall(r'<tr data-key="(.*?)"', page("view=tasks"))[:2] == ["bad", "join"]
    assert "Page 30 of 30" in page("view=tasks&group=part-7&page=30")
    assert 'data-key="bad" class="critical' in page("view=timeline")
    assert "Page 1 of 31" in page("view=tasks&needed_by=join")
    retry = button(page("task=part-7").partition("<aside")[2], "retry")
    assert "3 tasks will run again" in web.post(retry, headers=OURS).text


def test_a_mirror_follows_an_expansion_and_reads_again_only_when_members_are_dropped(started):
    fleet = started
    graph = Graph().add_node("list", external=True)
    run = fleet.client.submit(
        graph.add_node("each", run="true", for_each="list", depends_on="list")
    )
    mirrors = Mirrors()

    def look():
        with mirrors.current(fleet.client.session.runs, run.id) as mirror:
            stored = {task: view.record for task, view in run.tasks().items()}
            assert mirror.records == stored
            assert mirror.shape.needs.keys() == stored.keys()
            return mirror

    first = look()
    run.mark("list", "success", [1, 2, 3])
    run.wait(30)
    assert look() is first
    assert len(first.records) == 5
    run.retry("list")
    wait_until(lambda: run.status().counts["total"] == 2)
    assert look() is not first


def test_members_that_a_retry_replaced_with_as_many_show_their_new_items(started):
    graph = Graph().add_node("list", external=True)
    run = started.client.submit(
        graph.add_node("each", run="true", for_each="list", depends_on="list")
    )
    web = create_app(started.client).test_client()
    for item in ("monday", "friday"):
        run.mark("list", "success", [item], wait=30)
        run.wait(30)
        assert item in web.get(f"/runs/{run.id}?view=tasks").text
        run.retry("list")


def test_a_page_gives_the_command_lines_figures_and_no_link_that_fails(started):
    graph = (
        Graph("thirds")
        .add_node("bytes", call="os:urandom", args=[4])
        .add_node("text", call="builtins:str", args=[4], cache=True)
        .add_node("each", run='test ! -e "$MARKS.$DAGDISPATCH_ITEM"', for_each=[*"ab"])
        .depends_on("each", "bytes")
        .depends_on("each", "text")
    )
    for gate in "xyb":
        started.marks.open(gate)
        (run := started.client.submit(graph)).wait(60)
    web = create_app(started.client).test_client()

    def page(query):
        return web.get(f"/runs/{run.id}?{query}").text

    assert [t for t in ("bytes", "text", "each") if "result.json" in page(f"task={t}")] == ["text"]
    assert web.get(f"/runs/{run.id}/result.json?task=text").text == '"4"'
    assert "Result" not in page("task=each")
    assert run.task("text").attempts == 0
    assert 'data-label="Attempts"></td>' in page("view=tasks&q=text")
    assert re.search(r'data-key="each".*?"waited">(\S*)', page("view=timeline"), re.S)[1] == "0ms"
    assert ">33%" in web.get("/graphs/thirds").text


def test_a_stale_page_or_a_second_dashboard_changes_no_schedule(started, monkeypatch):
    client, graph = started.client, Graph("leap").add_node("a")
    client.schedules.add(graph, "0 0 29 2 *")
    web, other = (create_app(client).test_client() for _ in range(2))

    def offered(action):
        return button(web.get("/graphs/leap?from=2020-02-29&redo=all").text, action)

    def post(address, to=web):
        return to.post(address, headers=OURS).status_code

    def overtaken(store, *how):
        """The other dashboard acts between this one's check and its write."""
        monkeypatch.undo()
        assert post(address, other) == 200
        return store.swap(*how)

    try:
        pause = offered("pause")
        assert (post(pause), post(offered("resume")), post(pause)) == (200, 200, 409)
        for action in ("trigger", "backfill"):
            address = offered(action)
            monkeypatch.setattr(Schedules, "swap", overtaken)
            assert post(address) == 409
        wait_until(lambda: len(client.history("leap").runs) == 2)
        wait_until(lambda: not client.schedules.get("leap").backfills)
        assert post(address) == 409  # Though its plan is the same again.
        assert post(offered("backfill").replace("redo=all", "redo=failed")) == 409
        assert post(address.replace("backfill", "cancel")) == 409
        address = offered("trigger")
        client.schedules.add(graph.add_node("b"), "0 0 29 2 *", replace=True)
        assert (post(address), post("/graphs/leap/trigger")) == (409, 400)
        assert len(client.find_runs("leap").runs) == 2
    finally:
        client.schedules.remove("leap")


def test_runs_are_filtered_by_parameters_and_by_days_in_utc(started):
    run = started.client.submit(Graph(params={"region": "south pole"}).add_node("a"))
    run.wait(60)
    web = create_app(started.client).test_client()
    day = datetime.fromtimestamp(run.status().created, UTC).date()
    place = {"params": "region='south pole'"}
    for more, shown in (
        ({"params": "region"}, "Write parameters as"),
        ({"params": "region=south"}, "No run matches"),
        ({"since": day, "until": day}, run.id),
        ({"until": day - timedelta(1)}, "No run matches"),
        ({"since": day + timedelta(1)}, "No run matches"),
    ):
        assert shown in web.get(f"/?{urlencode(place | more)}").text, more


def test_a_graphs_page_says_what_it_leaves_out(started):
    client = started.client
    client.schedules.add(Graph.from_mapping({f"t{n}": [] for n in range(101)}), "@yearly", name="y")
    try:
        client.backfill("y", "2001-01-01", "2001-01-01").wait(60)
        page = create_app(client).test_client().get("/graphs/y?runs=2").text
    finally:
        client.schedules.remove("y")
    assert page.count('<th scope="row">') == 100
    assert "keeps up to 100 tasks" in page
    assert "Older ticks are left out" in page


def test_mirrors_are_bounded(fleet, monkeypatch):
    monkeypatch.setattr("dagdispatch.queries.mirror.MOST_TASKS", 2)
    mirrors, (a, b, c) = Mirrors(), (fleet.client.submit(ONE).id for _ in range(3))

    def look(run):
        with mirrors.current(fleet.client.session.runs, run) as mirror:
            return mirror

    of_a, of_b = look(a), look(b)
    assert look(a) is of_a
    look(c)
    assert look(a) is of_a
    assert look(b) is not of_b
