"""The dashboard in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from dagdispatch import Graph
from tests.support.web import start_dashboard

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, fleet):
    """Opens a page of a new dashboard. It must break no policy and ask no other server."""
    context, faults, asked, homes = browser.new_context(), [], [], []

    def visit(path, **env):
        homes.append(f"http://127.0.0.1:{start_dashboard(fleet, **env)}")
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(homes[0] + path)
        return page

    yield visit
    context.close()
    assert not faults
    assert all(url.startswith(homes[0]) for url in asked)


def box(page, task):
    return page.locator(".node", has=page.locator(".name", has_text=re.compile(f"^{task}$")))


def test_an_operator_finds_a_failure_retries_and_approves(fleet, visit):
    fleet.start()
    graph = (
        Graph()
        .add_node("test", run="test -e mended || { echo the disk is full; exit 3; }; echo fine")
        .add_node("gate", external=True, depends_on="test")
        .add_node("ship", run="true", depends_on="gate")
    )
    run = fleet.client.submit(graph)
    page = visit("/")
    page.get_by_role("link", name="1 failed").click()
    expect(box(page, "ship")).to_contain_class("blocked")
    page.keyboard.press("x")
    expect(page.locator("#log")).to_have_text("the disk is full")

    (fleet.folder / "mended").touch()
    page.get_by_role("button", name="Retry").click()
    expect(box(page, "test")).to_contain_class("success")
    expect(page.locator("#log")).to_have_text("fine")
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.locator("#log")).to_have_text("the disk is full")

    box(page, "gate").focus()
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Approve").click()
    expect(box(page, "ship")).to_contain_class("success")
    assert run.wait(30).state == "success"
    page.keyboard.press("2")
    page.get_by_text("No task that has started matches").wait_for()
    page.get_by_role("link", name="Clear the filter").click()
    expect(page.locator(".timeline .critical a")).to_have_text(["test", "gate", "ship"])


def test_it_shows_who_holds_a_lock_and_rides_out_an_outage(fleet, visit):
    fleet.start()
    graph = Graph().add_node("first", run="sleep 600", mutex="db", weight=1)
    run = fleet.client.submit(graph.add_node("second", run="true", mutex="db"))
    page = visit("/fleet")
    locks = page.get_by_role("region", name="Locks")
    expect(locks.get_by_role("link")).to_have_text(["first", "second"])
    locks.get_by_role("link", name="second").click()
    expect(page.locator("aside")).to_contain_text("held by first")
    page.get_by_role("button", name="Cancel").click()
    assert run.wait(30).state == "cancelled"
    expect(box(page, "first")).to_contain_class("cancelled")

    fleet.redis.kill()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")
    expect(box(page, "first")).to_be_visible()
    fleet.redis.start()
    expect(page.locator("#contact")).to_have_text("Live")


def test_zoom_brings_a_long_graph_into_view(fleet, visit):
    chain = Graph.from_mapping({"t0": []} | {f"t{n}": [f"t{n - 1}"] for n in range(1, 20)})
    page = visit(f"/runs/{fleet.client.submit(chain).id}")
    expect(box(page, "t19")).not_to_be_in_viewport()
    page.keyboard.press("z")
    expect(box(page, "t19")).to_be_in_viewport()


def test_ids_titles_and_logs_stay_text(fleet, visit):
    fleet.start()
    markup = '"><img src=x onerror=alert(1)><b id=made>&amp;#?/'
    graph = Graph().add_node(markup, title=f"{markup}\u202e", run=["printf", "%s\\a\\377", markup])
    run = fleet.client.submit(graph)
    run.wait(30)
    page = visit(f"/runs/{run.id}")
    page.locator(".node").click()
    expect(page.locator("aside h2")).to_have_text(markup)
    expect(page.locator("aside")).to_contain_text(f"{markup}\\u202e")
    expect(page.locator("#log")).to_have_text(f"{markup}\\x07\ufffd")
    for key in "23":
        page.keyboard.press(key)
        expect(page.locator(f"[aria-keyshortcuts='{key}'][aria-current]")).to_be_visible()
        expect(page.locator("tbody a")).to_have_text(markup)
        assert page.locator("img, #made").count() == 0
    page.get_by_role("link", name="Whole log").click()
    expect(page.locator("body")).to_contain_text(markup)
    assert page.locator("img, #made").count() == 0


def test_a_shared_link_survives_signing_in_and_keys_filter_and_switch_theme(fleet, visit):
    run = fleet.client.submit(Graph.from_mapping({"apple": [], "pear": [], "plum": []}))
    page = visit(f"/runs/{run.id}?view=tasks&q=pl", DAGDISPATCH_DASHBOARD_TOKEN="open")
    page.get_by_label("token").fill("open")
    page.keyboard.press("Enter")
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
