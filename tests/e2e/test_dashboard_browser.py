"""The dashboard in Chromium. The tests share one browser, one fleet and one dashboard."""

import json
import os
import re
import shutil
import signal
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from dagdispatch import Graph, load
from dagdispatch.errors import RefusedError
from tests.support.fleet import Fleet
from tests.support.marks import until_opened
from tests.support.waiting import wait_until
from tests.support.web import fetch, scrape, start_dashboard, tls_proxy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed"),
    pytest.mark.xdist_group("browser"),
]
expect.set_options(timeout=30_000)
GATED = (
    Graph("release").add_node("gate", external=True).add_node("ship", run="true", depends_on="gate")
)
FOR_EVER = "exec sleep 600"
NEEDLESS = (
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "InitialWebUI", "RenderDocument"),
    *("SpareRendererForSitePerProcess", "ProactivelySwapBrowsingInstance", "BackForwardCache"),
    *("PaintHolding", "OptimizationHints", "Translate", "MediaRouter", "HttpsUpgrades"),
)
"""Parts of Chromium that cost processor time. The list replaces Playwright's own."""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("site"))
    fleet.dispatcher("--storage", fleet.folder / "storage")
    fleet.worker(4, "--offer", "gpu=0,1", "--name", "steady")
    fleet.port = start_dashboard(fleet)
    fleet.dashboard = fleet.processes[-1]
    yield fleet
    fleet.close()


@pytest.fixture
def fleet(site):
    yield site
    for id in site.client.session.runs.active():
        with suppress(RefusedError):
            site.client.run(id).cancel(force=True)
        site.client.run(id).wait(60)
    for gate in site.folder.glob("marks.*"):
        gate.unlink()


@pytest.fixture(scope="module")
def tabs():
    """Two that every test uses, since opening one is the largest cost. They note what goes wrong."""
    names = "MAP dashboard.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options = [f"--host-resolver-rules={names}", "--no-proxy-server", "--disable-gpu"]
    options.append(f"--disable-features={','.join(NEEDLESS)}")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=options)
        context = browser.new_context(ignore_https_errors=True, reduced_motion="reduce")
        context.on("dialog", lambda dialog: dialog.accept())
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield [context.new_page(), context.new_page()], faults


@pytest.fixture
def visit(tabs, fleet):
    """Opens a page in the next tab. It must keep to its policy, which allows no other server."""
    pages, faults = tabs
    turns = cycle(pages)

    def visit(path, home=f"http://127.0.0.1:{fleet.port}", width=1280):
        page = next(turns)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(home + path)
        return page

    faults.clear()
    yield visit
    for page in pages:
        page.unroute_all()
        if page.url != "about:blank":
            page.goto("about:blank")
    assert not faults


def box(page, task):
    return page.locator(
        ".node", has=page.locator("title", has_text=re.compile(f"^{re.escape(task)}:"))
    )


def link(within, name):
    return within.get_by_role("link", name=name, exact=isinstance(name, str))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def buttons(page):
    return page.locator("main [data-post]")


def line(page, text):
    return page.locator("#log > div", has_text=re.compile(f"^{text}$"))


def freeze(page):
    """It shows what it shows now, as a tab does that was left in the background."""
    page.route(page.url, lambda route: route.abort())
    expect(page.locator("#contact")).to_have_text("Not live")


def ended(run):
    run.wait(60)
    return run


def saved(page, target):
    with page.expect_download() as download:
        target.click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def test_an_operator_finds_a_failure_retries_and_approves_and_its_link_stays(fleet, visit):
    graph = (
        Graph()
        .add_node(
            "test", run='test -e "$MARKS.mended" || { echo the disk is full; exit 3; }; echo fine'
        )
        .add_node("gate", external=True, depends_on="test")
        .add_node("ship", run="true", depends_on="gate")
    )
    run = ended(fleet.client.submit(graph))
    page = visit("/")
    page.locator(f"a[href='/runs/{run.id}?state=failed']").first.click()
    expect(box(page, "ship")).to_contain_class("blocked")
    page.keyboard.press("x")
    expect(page.locator("#log")).to_have_text("the disk is full")
    copied = page.url

    fleet.marks.open("mended")
    button(page, "Retry").click()
    expect(box(page, "test")).to_contain_class("success")
    expect(page.locator("#log")).to_have_text("fine")
    page.goto(copied)
    expect(page.locator("#log")).to_have_text("the disk is full")
    expect(page.locator("aside .alert")).to_contain_text(re.compile("attempt 1, .* exit code 3"))

    box(page, "gate").focus()
    page.keyboard.press("Enter")
    button(page, "Approve").click()
    expect(box(page, "ship")).to_contain_class("success")
    assert run.wait(30).state == "success"
    page.keyboard.press("2")
    page.get_by_text("No task that has started matches").wait_for()
    link(page, "Clear the filter").click()
    expect(page.locator(".timeline .critical a")).to_have_text(["test", "gate", "ship"])


def test_a_growing_log_is_followed_until_it_is_selected_or_scrolled(fleet, visit):
    steps = [
        "seq 350; printf half",
        "echo ' and whole'; seq 351 360",
        "seq 361 370",
        "seq 371 2000; exit 1",
    ]
    script = "".join(f"{until_opened(at)}\n{step}\n" for at, step in enumerate(steps))
    run = fleet.client.submit(Graph().add_node("talk", run=script))
    page, selected = visit(f"/runs/{run.id}?task=talk"), "getSelection().toString()"
    fleet.marks.open(0)
    expect(line(page, "half")).to_be_in_viewport()

    page.evaluate("""() => {
        const lines = document.querySelectorAll('#log span');
        getSelection().setBaseAndExtent(lines[348], 0, lines[350].firstChild, 4)
    }""")
    place = line(page, 349).bounding_box()
    fleet.marks.open(1)
    expect(line(page, 360)).to_be_attached()
    expect(line(page, "half and whole")).to_have_count(1)
    assert (page.evaluate(selected).split(), line(page, 349).bounding_box()) == (
        ["349", "350", "half"],
        place,
    )

    page.evaluate("getSelection().empty()")
    page.locator("#log").evaluate("log => log.scrollTo(0, log.scrollHeight)")
    fleet.marks.open(2)
    expect(line(page, 370)).to_be_in_viewport()

    line(page, 100).scroll_into_view_if_needed()
    scrolled = line(page, 100).evaluate("line => line.offsetTop - line.parentNode.scrollTop")
    fleet.marks.open(3)
    expect(page).to_have_url(re.compile("attempt=1"))
    assert (
        line(page, 100).evaluate("line => line.offsetTop - line.parentNode.scrollTop") == scrolled
    )
    expect(line(page, 100)).to_be_in_viewport()


def test_a_long_log_is_searched_linked_scrolled_and_downloaded(fleet, visit):
    long = f"start{'.' * 20_000}end"
    script = f"seq 200000; echo 'The <Needle>'; echo {long}; seq 200003 400000"
    run = ended(fleet.client.submit(Graph().add_node("talk", run=script)))
    page = visit(f"/runs/{run.id}?task=talk")
    link(page, "Whole log").click()
    expect(line(page, 400000)).to_be_in_viewport()
    page.get_by_label("Search the whole log").fill("<needle")
    expect(page.locator("#log mark")).to_have_text(["<Needle"])
    link(page, "Link to line 200001").click()
    page.reload()
    expect(page.locator("#log .chosen")).to_have_text("The <Needle>")
    expect(page.locator("#log .chosen")).to_be_in_viewport()
    assert "".join(page.locator("#log > div:has([data-number='200002'])").all_inner_texts()) == long

    first = int(page.locator("#log > div").first.inner_text())
    page.locator("#log").evaluate("log => log.scrollTo(0, 0)")
    expect(line(page, first - 1)).to_be_attached()
    expect(line(page, first)).to_be_in_viewport()
    link(page, "Start").click()
    expect(line(page, 1)).to_be_in_viewport()
    # Reading far in either direction keeps a bounded, unbroken stretch of lines.
    read_on = """async (log, [forward, until]) => {
        const number = () => Number((forward ? log.lastChild : log.firstChild).textContent);
        while (forward ? number() < until : number() > until) {
            log.scrollTop = forward ? log.scrollHeight : 0;
            await new Promise(wake => setTimeout(wake, 50));
        }
        return [...log.children].map(line => Number(line.textContent));
    }"""
    for forward, until in ((True, 1600), (False, 1), (True, 1501)):
        kept = page.locator("#log").evaluate(read_on, [forward, until])
        assert kept == [*range(kept[0], kept[0] + 1500)]
    assert saved(page, link(page, "Download")) == ("talk.1.log", run.logs("talk"))


def test_a_long_error_can_be_read(fleet, visit):
    text = f"{'x' * 3000}last"
    run = ended(
        fleet.client.submit(
            Graph().add_node("a", call="builtins:exec", args=[f"raise OSError('{text}')"])
        )
    )
    page = visit(f"/runs/{run.id}?task=a")
    expect(page.locator("aside")).to_contain_text(run.task("a").error)
    expect(page.locator("#log")).to_contain_text(f"OSError: {text}")


def test_latest_leads_to_one_run_and_a_double_click_is_one_action(fleet, visit):
    first = fleet.client.submit(GATED)
    page = visit("/runs/latest?task=gate")
    assert page.url.endswith(f"/runs/{first.id}?task=gate")
    second, posted = fleet.client.submit(GATED), []
    page.on("request", lambda request: request.method == "POST" and posted.append(request.url))

    button(page, "Pause").click()
    button(page, "Resume").hover()
    page.mouse.down(click_count=2)  # The second half of a double click, on a quick server.
    page.mouse.up(click_count=2)
    button(page, "Resume").dblclick()
    expect(button(page, "Pause")).to_be_visible()
    button(page, "Approve").dblclick()
    expect(box(page, "ship")).to_contain_class("success")
    expect(page.locator("#outcome")).to_have_text(f'Run {first.id}: Approved "gate".')
    assert [re.search(r"(\w+)\?", url)[1] for url in posted] == ["pause", "resume", "approve"]
    assert second.task("gate").state == "pending"


def test_of_two_decisions_at_once_one_stands(fleet, visit):
    run = fleet.client.submit(GATED)
    pages = {name: visit(f"/runs/{run.id}?task=gate") for name in ("Approve", "Reject")}
    for name, page in pages.items():
        expect(button(page, name)).to_be_visible()
    session, leader = fleet.client.session, fleet.leader()

    def marks():
        return sum(
            b'"mark"' in fields[1] and run.id.encode() in fields[1]
            for _, fields in session.channel.one("XRANGE", session.keys.inbox, "-", "+")
        )

    leader.send_signal(signal.SIGSTOP)  # Both pass every check but the dispatcher's.
    session.channel.one("PEXPIRE", session.keys.leader, 60_000)
    try:
        for count, (name, page) in enumerate(pages.items(), 1):
            button(page, name).click()
            wait_until(lambda count=count: marks() == count)
            expect(button(page, "Cancel")).to_have_css("pointer-events", "none")
    finally:
        leader.send_signal(signal.SIGCONT)
    expect(pages["Approve"].locator("#outcome")).to_contain_text("Approved")
    expect(pages["Reject"].locator("#outcome")).to_contain_text("changed since you saw it")
    assert run.wait(30).state == "success"


def test_a_local_run_that_is_retried_or_triggered_from_the_page_outlives_its_terminal(fleet, visit):
    local = {"DAGDISPATCH_REDIS_URL": ""}
    home = f"http://127.0.0.1:{start_dashboard(fleet, DAGDISPATCH_DASHBOARD_TOKEN='k', **local)}"
    dashboard, page = fleet.processes[-1], visit("/", home)
    page.get_by_label("token").fill("k")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("There is no run yet")
    # It outlasts the time that its pool would take to notice a dead submitter.
    script = f"""test -e "$MARKS.mended" || exit 1; {until_opened("go")}; sleep 2
        test -z "$DAGDISPATCH_DASHBOARD_TOKEN"
    """
    (fleet.folder / "g.json").write_text(json.dumps({"tasks": {"a": {"run": script}}}))
    assert fleet.cli("submit", "g.json", env=fleet.env | local).returncode == 1
    fleet.cli("schedule", "add", "g.json", "--cron", "@yearly", env=fleet.env | local)
    fleet.marks.open("mended")
    page.goto(f"{home}/runs/latest")
    retried = page.url.rpartition("/")[2]
    button(page, "Retry").click()
    expect(page.locator("#outcome")).to_contain_text("1 task will run again")
    page.goto(f"{home}/graphs/g")
    button(page, "Trigger").click()
    expect(page.locator("#outcome")).to_contain_text("Started run")
    page.context.clear_cookies()
    os.killpg(dashboard.pid, signal.SIGHUP)
    dashboard.wait()
    fleet.marks.open("go")
    for which in (["--run", retried], []):
        assert fleet.cli("wait", *which, env=fleet.env | local).returncode == 0


def test_a_stale_page_changes_nothing(fleet, visit):
    run = fleet.client.submit(GATED.add_node("build", run="true").depends_on("gate", "build"))
    page = visit(f"/runs/{run.id}?task=gate")
    expect(button(page, "Approve")).to_be_visible()
    freeze(page)
    run.retry("build")
    wait_until(lambda: run.task("build").attempts == 2 and run.task("build").state == "success")
    button(page, "Approve").click()
    expect(page.locator("#outcome")).to_contain_text("changed since you saw it")
    assert run.task("gate").state == "pending"


def test_a_frozen_dashboard_is_not_live(fleet, visit):
    page = visit("/fleet")
    fleet.dashboard.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#stale")).to_contain_text("has not answered yet")
        expect(page.locator("#contact")).to_have_text("Not live")
    finally:
        fleet.dashboard.send_signal(signal.SIGCONT)
    expect(page.locator("#contact")).to_have_text("Live")


def test_whoever_holds_what_a_task_lacks_is_named_and_linked(fleet, visit):
    fleet.client.set_cap("api", 1)
    takes = {"mutex": "db", "category": "api", "resources": {"gb": 2}, "requests": {"gpu": 2}}
    graph = Graph(budgets={"gb": 2}).add_node("holder", run=FOR_EVER, **takes)
    holding = fleet.client.submit(graph)
    wait_until(lambda: holding.status().counts["running"])
    graph = Graph(budgets={"gb": 2})
    for key, value in takes.items():
        graph = graph.add_node(key, run="true", **{key: value})
    run = fleet.client.submit(graph)

    page = visit("/fleet")
    expect(page.get_by_role("region", name="Locks").get_by_role("link")).to_have_text(
        ["holder", "mutex"]
    )
    caps = page.get_by_role("region", name="Caps")
    expect(caps.get_by_role("link")).to_have_text(["holder", "resources", "holder", "category"])
    expect(caps.get_by_role("row", name="api")).to_contain_text("an operator")
    expect(page.get_by_role("row", name="steady")).to_contain_text(
        re.compile(r"gpu\s+2 of 2.*holder\s+gpu 2 \(gpu ids 0,1\)", re.S)
    )
    link(caps, "category").click()
    expect(page.locator("aside")).to_contain_text("An operator set that limit")
    for task in takes:
        box(page, task).click()
        expect(page.locator("aside h2")).to_have_text(task)
        expect(link(page.locator("aside"), "holder")).to_have_attribute(
            "href", f"/runs/{holding.id}?task=holder"
        )

    crowd = fleet.client.submit(Graph().add_node("crowd", run=FOR_EVER, for_each=[*"abc"]))
    wait_until(lambda: crowd.status().counts["running"] == 3)
    run = fleet.client.submit(Graph().add_node("late", run="true"))
    page.goto(page.url.partition("/runs")[0] + f"/runs/{run.id}?task=late")
    expect(page.locator("aside p", has_text="All slots busy").get_by_role("link")).to_have_count(4)
    fleet.client.set_cap("api", None)


def test_only_the_buttons_that_work_are_shown(fleet, visit):
    graph = Graph().add_node("flaky", run="false", allow_failure=True)
    page = visit(f"/runs/{ended(fleet.client.submit(graph)).id}")
    expect(page.locator("h1 + .state")).to_contain_text("success")
    expect(buttons(page)).to_have_count(0)

    run = fleet.client.submit(
        graph.add_node("work", run=FOR_EVER).add_node("tidy", run=FOR_EVER, finally_=True)
    )
    page = visit(f"/runs/{run.id}")
    expect(box(page, "flaky")).to_contain_class("failed")
    expect(buttons(page)).to_have_text(["Pause", "Cancel"])
    button(page, "Cancel").click()
    expect(box(page, "tidy")).to_contain_class("running")
    expect(page.locator("h1 + .state")).to_contain_text("stopping")
    expect(buttons(page)).to_have_text(["Force cancel"])
    button(page, "Force cancel").click()
    expect(page.locator("h1 + .state")).to_contain_text("cancelled")
    expect(buttons(page)).to_have_text(["Retry"])


def test_items_and_matrix_ids_can_be_told_apart(fleet, visit):
    graph = Graph().add_node("load", run="test $DAGDISPATCH_ITEM != tue", for_each=["mon", "tue"])
    matrix = {"arch": ["x86_64"], "os": ["linux", "macos"], "suite": ["everything"]}
    run = ended(fleet.client.submit(graph.add_node("integration", run="true", matrix=matrix)))
    page = visit(f"/runs/{run.id}")
    labels = set(page.locator(".node .name").all_text_contents())
    assert labels == {
        "load",
        "load[0] mon",
        "load[1] tue",
        "integration…linux",
        "integration…macos",
    }
    expect(page.locator("aside li").first).to_contain_text("load[1] tue")
    page.keyboard.press("x")
    expect(page.locator("dt:text('Item') + dd")).to_have_text("tue")


def test_a_cut_list_says_so_and_leads_to_the_rest(fleet, visit):
    graph = Graph.from_mapping({f"pad{n}": [] for n in range(200)})
    for n in range(30):
        graph = graph.add_node(f"bad{n}", run="false")
    for n in range(8):
        graph = graph.add_node(f"stuck{n}", run="true", queue=f"nobody{n}")
    run = fleet.client.submit(graph.add_node("join", depends_on=["bad0", "bad1"]))
    wait_until(lambda: run.status().counts["failed"] == 30)
    page = visit("/")
    link(page, "5 more queues").click()
    expect(page.get_by_role("region", name="Queues").get_by_text("nobody")).to_have_count(8)

    page = visit(f"/runs/{run.id}")
    page.get_by_text("More is missing").click()
    link(page, "All 30 failed tasks").click()
    expect(page.locator("tbody tr")).to_have_count(30)
    expect(page.get_by_text("No worker listens on queue nobody7").first).to_be_visible()
    for failure in ("bad0", "bad1"):
        link(page.locator("tbody"), failure).click()
        expect(page.locator("aside h2")).to_have_text(failure)
        expect(page.locator("dt:text('Blocks') + dd")).to_have_text("join")
    link(page, re.compile("1 blocked")).click()
    expect(page.locator("tbody tr")).to_contain_text([re.compile(r"because of\s+bad0, bad1")])


def test_a_tasks_files_are_downloads_and_its_memory_and_devices_are_shown(fleet, visit, tmp_path):
    (tmp_path / "graph.yaml").write_text("""
ship: true
tasks:
  make:
    requests: {gpu: 1}
    run: |
      echo '<script>alert(1)</script>' > 'a "b".html'; head -c 5000000 /dev/zero > big
      for n in $(seq 12); do echo $n > part$n; done; echo odd > "$(printf 'z\\377')"; sleep 0.2
""")
    run = ended(fleet.client.submit(load(tmp_path / "graph.yaml")))
    page = visit(f"/runs/{run.id}?task=make")
    expect(page.locator("dt:text('Devices') + dd")).to_have_text(re.compile("gpu [01]"))
    expect(page.locator("dt:text('Peak memory') + dd")).to_contain_text("iB")
    assert saved(page, link(page, 'a "b".html'))[1] == b"<script>alert(1)</script>\n"
    link(page, "All 15 files").click()
    assert saved(page, link(page, "big")) == ("big", bytes(5_000_000))
    assert fetch(fleet.port, page.locator(".files a").last.get_attribute("href")).text == "odd\n"
    link(page, "Fleet").click()
    expect(page.get_by_role("region", name="Storage")).to_contain_text(
        re.compile(r"blobs in /.*storage\s+[\d.]+ MiB")
    )


def test_a_phone_shows_bars_whole_names_and_the_task_that_was_tapped(fleet, visit):
    graph = Graph("nightly-warehouse").add_node("extract-customers", run="sleep 0.1")
    for n in range(20):
        graph = graph.add_node(f"load-{n}", run="true", depends_on="extract-customers")
    run = ended(fleet.client.submit(graph))
    page = visit(f"/runs/{run.id}?view=timeline", width=390)
    assert page.locator(".timeline td svg").first.bounding_box()["width"] > 300
    assert link(page, "extract-customers").bounding_box()["height"] < 25
    page.locator(".timeline a").last.click()
    expect(page.locator("aside h2")).to_be_in_viewport()
    home = page.url.partition("/runs")[0]
    for path in (
        "/",
        "/fleet",
        "/graphs/nightly-warehouse",
        f"/runs/{run.id}?view=tasks",
        f"/runs/{run.id}/log?task=load-1",
    ):
        page.goto(home + path)
        wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
        assert page.locator("html, .card, .canvas").evaluate_all(wide) == 0, path


def test_runs_are_filtered_paged_and_told_apart_with_what_needs_a_person_first(fleet, visit):
    client, graph = fleet.client, Graph("daily", params={"day": 0, "region": "eu"}).add_node("a")
    waiting = client.submit(GATED)
    late = client.submit(Graph("slow", deadline=0.01).add_node("a", run=FOR_EVER))
    failed = ended(client.submit(graph.add_node("b", run="false"), params={"region": "south pole"}))
    for run in [client.submit(graph, params={"day": day}) for day in range(1, 61)]:
        run.wait(60)
    page = visit("/")
    needs, runs = (
        page.get_by_role("region", name=name, exact=True) for name in ("Needs a person", "Runs")
    )
    for run, word in ((failed, "failed"), (late, "late"), (waiting, "1 to approve")):
        expect(needs.get_by_role("row", name=run.id)).to_contain_text(word)
        expect(needs.get_by_role("row", name=run.id)).to_be_in_viewport()
    expect(runs).to_contain_text("2 unfinished runs on later pages")

    page.get_by_label("Graph or schedule").fill("daily")
    page.get_by_label("State", exact=True).select_option("success")
    button(page, "Filter").click()
    days = runs.locator(".param", has_text="day=")
    expect(days).to_have_text([f"day={day}" for day in range(60, 10, -1)])
    link(page, "Older runs").click()
    expect(days).to_have_text([f"day={day}" for day in range(10, 0, -1)])
    expect(link(page, "Older runs")).to_have_count(0)

    link(page, "Clear").click()
    expect(page.get_by_label("Graph or schedule")).to_have_value("")
    day = datetime.fromtimestamp(failed.status().created, UTC).date()
    page.get_by_label("Parameters").fill("region='south pole'")
    for label in ("Submitted from", "Until"):
        page.get_by_label(label).fill(str(day))
    button(page, "Filter").click()
    expect(runs.locator("tbody tr")).to_have_text([re.compile(failed.id)])
    assert f"since={day}&until={day}" in page.url


def test_a_schedule_is_backfilled_paused_and_triggered_and_its_grid_leads_to_a_failure(
    fleet, visit
):
    script = 'case "$DAGDISPATCH_PARAM_TICK" in 2021*) echo no rows; exit 1; esac'
    graph = Graph("yearly", params={"tick": None}).add_node("load", run=script)
    schedules = fleet.client.schedules
    schedules.add(graph.add_node("check", run="true", matrix={"n": [1, 2]}), "@yearly")
    fleet.client.backfill("yearly", "2023-01-01", "2023-01-01").wait(60)
    page = visit("/graphs")
    link(page, "yearly").click()
    schedule = page.get_by_role("region", name="Schedule", exact=True)
    expect(schedule).to_contain_text(schedules.get("yearly").next)
    expect(link(schedule, re.compile("2024-01-01.*missing"))).to_be_visible()

    for to, shown in (("2019-01-01", "The range is empty"), ("2023-01-01", "3 ticks to run")):
        page.get_by_label("From", exact=True).fill("2020-01-01")
        page.get_by_label("To", exact=True).fill(to)
        button(page, "Plan").click()
        expect(page.get_by_role("region", name="Backfill")).to_contain_text(shown)
    started = button(page, "Start the backfill").get_attribute("data-post")
    button(page, "Start the backfill").click()
    cells = page.locator(".grid tr[data-key=load] .cell")
    expect(cells).to_have_class(
        [f"cell {state}" for state in ("success", "failed", "success", "success")]
    )
    expect(page.locator(".grid .column rect")).to_have_count(4)

    paused, triggered = (
        button(page, name).get_attribute("data-post") for name in ("Pause", "Trigger")
    )
    button(page, "Trigger").click()
    expect(cells).to_have_count(5)
    for stale in (started, triggered):
        assert fetch(fleet.port, stale, "POST", X_Dagdispatch="1").status == 409
    button(page, "Pause").click()
    expect(button(page, "Resume")).to_be_visible()
    assert schedules.get("yearly").paused
    assert fetch(fleet.port, paused, "POST", X_Dagdispatch="1").status == 409

    cells.nth(1).click()
    expect(page.locator("#log")).to_have_text("no rows")
    expect(page.locator(".tick")).to_contain_text("2021-01-01")
    link(page, "yearly").click()
    page.locator(".grid tr[data-key=check] .cell").first.click()
    expect(page.locator("tbody a")).to_have_text(["check[n=1]", "check[n=2]"])
    schedules.remove("yearly")


def test_zoom_brings_a_long_graph_into_view(fleet, visit):
    chain = Graph.from_mapping({"t0": []} | {f"t{n}": [f"t{n - 1}"] for n in range(1, 20)})
    page = visit(f"/runs/{fleet.client.submit(chain).id}")
    expect(box(page, "t19")).not_to_be_in_viewport()
    page.keyboard.press("z")
    expect(box(page, "t19")).to_be_in_viewport()


def test_ids_titles_and_logs_stay_text(fleet, visit):
    markup = '"><img src=x onerror=alert(1)><b id=made>&amp;#?/'
    graph = Graph().add_node(markup, title=f"{markup}\u202e", run=["printf", "%s\\a\\377", markup])
    page = visit(f"/runs/{ended(fleet.client.submit(graph)).id}")
    page.locator(".node").click()
    expect(page.locator("aside h2")).to_have_text(markup)
    expect(page.locator("aside")).to_contain_text(f"{markup}\\u202e")
    expect(page.locator("#log")).to_have_text(f"{markup}\\x07\ufffd")
    for key in "23":
        page.keyboard.press(key)
        expect(page.locator(f"[aria-keyshortcuts='{key}'][aria-current]")).to_be_visible()
        expect(page.locator("tbody a")).to_have_text(markup)
        assert page.locator("img, #made").count() == 0
    link(page, "Whole log").click()
    page.get_by_label("Search the whole log").fill("<img src")
    expect(page.locator("#log mark")).to_have_text("<img src")
    assert page.locator("img, #made").count() == 0


def test_keys_filter_and_switch_theme(fleet, visit):
    run = fleet.client.submit(Graph.from_mapping({"apple": [], "pear": [], "plum": []}))
    page = visit(f"/runs/{run.id}?view=tasks&q=pl")
    expect(page.locator("tbody a")).to_have_text(["apple", "plum"])
    page.keyboard.press("/")
    page.keyboard.press("End")
    page.keyboard.type("u")
    expect(page.locator("tbody a")).to_have_text(["plum"])
    assert page.url.endswith("?view=tasks&q=plu")

    light, dark = "rgb(244, 245, 247)", "rgb(14, 17, 22)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.keyboard.press("Escape")
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_behind_a_tls_proxy_a_link_survives_signing_in_and_a_neighbour_stays_signed_in(
    fleet, visit, tmp_path
):
    run = fleet.client.submit(GATED)
    ports = {
        token: start_dashboard(fleet, DAGDISPATCH_DASHBOARD_TOKEN=token) for token in ("one", "two")
    }
    with tls_proxy(tmp_path, ports["one"]) as one, tls_proxy(tmp_path, ports["two"]) as two:
        pages = []
        for token, port in (("one", one), ("two", two)):
            pages.append(page := visit("/runs/latest?task=gate", f"https://dashboard.test:{port}"))
            page.get_by_label("token").fill(token)
            page.keyboard.press("Enter")
            expect(page).to_have_url(f"https://dashboard.test:{port}/runs/{run.id}?task=gate")
        first, second = pages
        assert [cookie["secure"] for cookie in first.context.cookies()] == [True, True]
        button(second, "Sign out").click()
        expect(second.get_by_label("token")).to_be_visible()
        assert second.goto(f"https://dashboard.test:{two}/static/x").text() == "Not found.\n"
        button(first, "Approve").click()
        expect(box(first, "ship")).to_contain_class("success")


def test_a_dead_worker_is_lost_with_no_dispatcher_and_stays_listed(fleet, visit):
    frail = fleet.worker(1, "-q", "frail", "--name", "frail", env={"DAGDISPATCH_HEARTBEAT": "0.3"})
    run = fleet.client.submit(Graph().add_node("work", run=FOR_EVER, queue="frail"))
    wait_until(lambda: run.status().counts["running"])
    fleet.leader().kill()
    os.killpg(frail.pid, signal.SIGKILL)
    try:
        workers, page = visit("/fleet"), visit(f"/runs/{run.id}?task=work")
        row = workers.get_by_role("region", name="Workers").get_by_role("row", name="frail")
        expect(row.locator(".state")).to_contain_text("lost")
        expect(box(page, "work")).to_contain_text("lost")
        expect(page.locator("aside")).to_contain_text("Worker lost")
        assert run.overview().running == []
        metrics = scrape(fleet.port)
        assert (metrics["workers"], metrics["workers_lost"], metrics["queue_slots:frail"]) == (
            1,
            1,
            0,
        )
    finally:
        fleet.dispatcher()
    expect(row.get_by_role("link")).to_have_count(0)
    expect(row.locator(".state")).to_contain_text("lost")
    assert [worker.state for worker in fleet.client.workers()] == ["idle", "lost"]


def test_it_rides_out_an_outage(fleet, visit):
    page = visit(f"/runs/{ended(fleet.client.submit(Graph().add_node('a'))).id}")
    fleet.redis.kill()
    try:
        expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")
        expect(box(page, "a")).to_be_visible()
    finally:
        fleet.redis.start()
    expect(page.locator("#contact")).to_have_text("Live")
