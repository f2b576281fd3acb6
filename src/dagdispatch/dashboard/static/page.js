// The server draws every page. This keeps the page current, sends actions and binds keys.
"use strict";

const PERIOD_MS = 1000;
const SILENCE_MS = 3000;
const PATIENCE_MS = 30000;
const OUTCOME_MS = 10000;
const $ = (selector) => document.querySelector(selector);
let timer, outcomeTimer, request;

// Changes only what differs, so that focus, scrolling and selected text survive a refresh.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) {
    return old.replaceWith(fresh);
  }
  if (old.id === "log") return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((node, at) => (olds[at] ? patch(olds[at], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

function showContact(trouble) {
  $("#contact").textContent = trouble ? "Not live" : "Live";
  $("#stale").textContent = trouble && `${trouble} This page shows what was last known.`;
  document.body.classList.toggle("stale", Boolean(trouble));
}

async function load({ moved = false } = {}) {
  clearTimeout(timer);
  request?.abort();
  const own = (request = new AbortController());
  const began = performance.now();
  const silence = setTimeout(showContact, SILENCE_MS, "The dashboard has not answered yet.");
  try {
    const signal = AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]);
    const response = await fetch(location.href, { signal });
    if (response.status === 401) return location.reload();
    if (response.redirected) history.replaceState(null, "", response.url);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status >= 500) {
      showContact(page.querySelector("#problem")?.textContent ?? "The dashboard met a fault.");
    } else {
      show(page, moved);
      showContact("");
    }
  } catch {
    if (own.signal.aborted) return;
    showContact("The dashboard does not answer.");
  } finally {
    clearTimeout(silence);
  }
  // A page that is slow to draw is asked for less often.
  const pause = Math.max(PERIOD_MS, Math.min(4 * (performance.now() - began), 2 * PERIOD_MS));
  timer = setTimeout(() => document.hidden || load(), pause);
}

function show(page, moved) {
  const focused = document.activeElement.getAttribute("href");
  patch($("main"), page.querySelector("main"));
  // A row that moved was drawn anew.
  if (focused && document.activeElement === document.body) {
    $(`main [href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
  document.title = page.title;
  const search = $("#search");
  if (search && search !== document.activeElement) search.value = search.defaultValue;
  if (moved) for (const form of document.forms) form.reset();
  settle(moved);
}

function settle(moved) {
  const address = $("[data-address]")?.dataset.address;
  if (address) history.replaceState(null, "", address);
  if (moved && !document.activeElement.matches("input")) {
    $(".canvas .selected")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    $(".chosen aside h2")?.scrollIntoView({ block: "nearest" });
  }
  fillLog();
}

function go(url, how = "pushState") {
  history[how](null, "", url);
  load({ moved: true });
}

async function act(button) {
  const marks = document.body.classList;
  if (marks.contains("acting") || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
  marks.add("acting");
  const outcome = $("#outcome");
  clearTimeout(outcomeTimer);
  outcome.textContent = "Waiting for the dispatcher…";
  try {
    const headers = { "X-Dagdispatch": "1" };
    const response = await fetch(button.dataset.post, { method: "POST", headers });
    outcome.textContent = response.status === 401 ? "Sign in first." : await response.text();
    // Whoever retries wants to see the new attempt.
    if (response.ok) history.replaceState(null, "", withQuery({ attempt: "" }));
  } catch {
    outcome.textContent = "The dashboard does not answer.";
  }
  outcomeTimer = setTimeout(() => (outcome.textContent = ""), OUTCOME_MS);
  await load();
  marks.remove("acting");
}

// This page's address with these parts of its query changed. An empty one is dropped.
function withQuery(changes) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  return url;
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

addEventListener("click", (event) => {
  const target = event.target.closest("a[href], [data-post], #theme, #zoom");
  if (!target || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  if (target.id === "theme") return switchTheme();
  if (target.id === "zoom") return document.body.classList.toggle("fitted");
  if (target.dataset.post) return event.detail > 1 || act(target);
  if ("afresh" in target.dataset) $("#log").dataset.key = "";
  const url = new URL(target.getAttribute("href"), location.href);
  if (url.pathname === location.pathname && !url.hash) {
    event.preventDefault();
    go(url);
  }
});

addEventListener("input", ({ target }) => {
  if (target.id === "search") go(withQuery({ q: target.value, page: "", at: "" }), "replaceState");
});

addEventListener("keydown", (event) => {
  if (event.metaKey || event.ctrlKey || event.altKey) return;
  if (event.target.matches("input, select")) return void (event.key === "Escape" && event.target.blur());
  const target = $(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
});

addEventListener("DOMContentLoaded", () => {
  if (!$("#contact")) return;
  addEventListener("popstate", () => load({ moved: true }));
  document.addEventListener("visibilitychange", () => document.hidden || load());
  settle(true);
  timer = setTimeout(load, PERIOD_MS);
});
