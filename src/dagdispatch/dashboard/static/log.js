// Fills a log as it is scrolled and as it grows. What is being read or selected never moves.
"use strict";

const MOST_LINES = 1500;
const NEAR_PX = 400;

const belowView = (log) => log.scrollHeight - log.scrollTop - log.clientHeight;
const holdsSelection = (log) => !getSelection().isCollapsed && getSelection().containsNode(log, true);
const follows = (log) => belowView(log) < 4 && !log.known.more && !holdsSelection(log);
const overfull = (log) => log.childElementCount > MOST_LINES && !holdsSelection(log);

// What to ask for, if anything. `log.known` is what the last answer said of the end.
function wanted(log, searching) {
  const { known, firstChild: first } = log;
  if (!known) return {};
  if (!searching && first?.dataset.at > 0 && log.scrollTop < NEAR_PX) return { before: first.dataset.at };
  if (belowView(log) < NEAR_PX && (known.more || known.grows)) {
    return { after: known.next, line: known.line, ...(follows(log) && { follow: 1 }) };
  }
}

async function fillLog() {
  const log = $("#log");
  const searching = log && new URL(log.dataset.key, location.href).searchParams.has("q");
  const query = log && !log.busy && wanted(log, searching);
  if (!query) return;
  log.busy = true;
  log.onscroll = () => follows(log) && log.scrollTop >= NEAR_PX || fillLog();
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch(`${log.dataset.key}&${new URLSearchParams(query)}`, { signal });
    const text = await response.text();
    if (!response.ok) return void (log.dataset.note = response.status === 401 ? "" : text);
    const page = new DOMParser().parseFromString(text, "text/html").body.firstChild;
    if (query.before) putBefore(log, page);
    else putAfter(log, page, searching);
    log.dataset.note = log.known.more ? "Reading on…" : log.firstChild ? "" : log.dataset.empty;
  } catch {
    return; // The page says that it is not live.
  } finally {
    log.busy = false;
  }
  if (query.before || !query.after || log.known.more) fillLog();
}

function putBefore(log, page) {
  const below = belowView(log);
  log.prepend(...page.children);
  log.scrollTop += belowView(log) - below;
  while (overfull(log)) {
    const { dataset, firstChild: link } = log.removeChild(log.lastChild);
    log.known = { next: dataset.at, line: Number(link.dataset.number) || "", more: true };
  }
}

function putAfter(log, page, searching) {
  const opening = !log.known;
  const following = !opening && !searching && follows(log);
  if (page.dataset.replaces) {
    if (!(opening || following)) return; // The reader took hold of it meanwhile.
    log.replaceChildren();
  }
  const [last, first] = [log.lastChild, page.firstElementChild];
  if (last && last.dataset.at === first?.dataset.at) {
    first.remove();
    extendLine(last.lastChild, first.lastChild);
  }
  log.append(...page.children);
  log.known = { ...page.dataset };
  const below = belowView(log);
  while (!searching && overfull(log)) log.firstChild.remove();
  log.scrollTop += belowView(log) - below;
  const chosen = opening && log.querySelector(".chosen");
  if (chosen) log.scrollTop = chosen.offsetTop - log.clientHeight / 3;
  else if (following || (opening && !searching && !log.known.more)) log.scrollTop = log.scrollHeight;
}

function extendLine(old, fresh) {
  const [had, has] = [old.lastChild, fresh.childNodes[old.childNodes.length - 1]];
  if (had?.data && has?.data?.startsWith(had.data)) had.appendData(has.data.slice(had.length));
  patch(old, fresh);
}
