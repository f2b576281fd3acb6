"""The dashboard's server, asked without a browser."""

import re
from urllib.parse import urlencode

from dagdispatch import Graph
from dagdispatch.dashboard.app import create_app
from dagdispatch.queries.mirror import Mirrors
from tests.support.waiting import wait_until
from tests.support.web import fetch, start_dashboard

FORM = {"Content_Type": "application/x-www-form-urlencoded"}
OURS = {"X-Dagdispatch": "1"}
ONE = Graph().add_node("a", run="true")


def boxes(page):
    return re.findall(r"<title>(.*?): ", page.partition("<main")[2])


def test_another_address_needs_a_token(fleet):
    done = fleet.cli("dashboard", "--host", "0.0.0.0", "--token", " ", "--port", 0)
    assert done.returncode == 2
    assert "DAGDISPATCH_DASHBOARD_TOKEN" in done.stderr


def test_a_token_guards_all_but_the_health_checks(fleet):
    run = fleet.client.submit(ONE)
    port = start_dashboard(fleet, DAGDISPATCH_DASHBOARD_TOKEN="sésame")
    assert [fetch(port, path).status for path in ("/healthz", "/readyz")] == [200, 200]
    assert fetch(port, f"/runs/{run.id}/cancel", "POST", **OURS).status == 401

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
        assert fetch(port, path, Cookie="dagdispatch=wrong").status == 401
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


def test_it_shows_local_runs_with_no_url(fleet):
    local = {"DAGDISPATCH_REDIS_URL": ""}
    port = start_dashboard(fleet, **local)
    assert "There is no run yet" in fetch(port, "/").text
    (fleet.folder / "g.yaml").write_text("tasks: {hello: {run: echo from-a-local-run}}")
    assert fleet.cli("submit", "g.yaml", env=fleet.env | local).returncode == 0
    page = fetch(port, "/runs/latest?task=hello").text
    assert re.search(r'id="log"[^>]*>from-a-local-run', page)


def test_actions_come_only_from_the_page_and_approve_only_what_waits_for_it(fleet):
    fleet.dispatcher()
    fleet.leader()
    run = fleet.client.submit(ONE.add_node("gate", external=True).depends_on("gate", "a"))
    web, path = create_app(fleet.client).test_client(), f"/runs/{run.id}"
    for headers in ({}, OURS | {"Sec-Fetch-Site": "same-site"}):
        assert web.post(f"{path}/cancel", headers=headers).status_code == 403
    assert web.get(f"{path}/cancel").status_code == 405
    assert "Access-Control-Allow-Origin" not in web.options(f"{path}/cancel").headers
    for task in ("a", "gate"):
        assert web.post(f"{path}/approve?task={task}", headers=OURS).status_code == 409
    assert (run.status().state, run.status().counts["pending"]) == ("running", 2)
    assert web.post(f"{path}/cancel", headers=OURS).status_code == 200
    assert run.wait(30).state == "cancelled"


def test_a_bad_link_is_explained(fleet):
    web, run = create_app(fleet.client).test_client(), fleet.client.submit(ONE)
    for path, status, text in (
        ("/nothing", 404, "No such page"),
        ("/runs/zzz", 404, "No such run"),
        (f"/runs/{run.id}?view=pie", 400, "view is one of"),
        (f"/runs/{run.id}?page=-1", 400, "page is a number"),
        (f"/runs/{run.id}?task=b", 200, "has no task"),
        (f"/runs/{run.id}?task=a&attempt=7", 200, "has no attempt 7"),
        (f"/runs/{run.id}?view=tasks&group=gone&page=9", 200, "0 tasks"),
        (f"/runs/{run.id}?view=timeline", 200, "critical path"),
    ):
        answer = web.get(path)
        assert (answer.status_code, text in answer.text) == (status, True), path


def test_a_large_run_is_grouped_filtered_and_shown_around_its_failure(fleet):
    fleet.start()
    graph = Graph.from_mapping({f"part-{n}": [] for n in range(3000)}).add_node("bad", run="false")
    graph = graph.add_node("join", depends_on=[*(f"part-{n}" for n in range(3000)), "bad"])
    run = fleet.client.submit(graph)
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


def test_a_mirror_follows_an_expansion_and_reads_again_only_when_members_are_dropped(fleet):
    fleet.start()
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
