"""What the templates may use. They escape markup themselves."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Final
from urllib.parse import quote, urlencode

from flask import Flask, request
from markupsafe import Markup

from dagdispatch.dashboard import layout
from dagdispatch.dashboard.labels import short, told_apart
from dagdispatch.dashboard.paging import paged
from dagdispatch.dashboard.selection import RELATIONS, VIEWS
from dagdispatch.model.labels import param_text
from dagdispatch.model.offers import shown, size_of, told
from dagdispatch.phrases import amount_of_bytes, counted, duration, printable
from dagdispatch.queries.mirror import URGENCY
from dagdispatch.queries.tasks import item_of
from dagdispatch.schedules.history import Cell, PastRun
from dagdispatch.session import Session

SIGNS: Final = {
    "success": "✓",
    "skipped": "»",
    "failed": "✕",
    "blocked": "⊘",
    "cancelled": "■",
    "running": "●",
    "queued": "◐",
    "pending": "○",
    "paused": "‖",
}
"""In the order of a progress bar."""


def set_up_templates(app: Flask, session: Session) -> None:
    templates = app.jinja_env
    templates.trim_blocks = templates.lstrip_blocks = True
    templates.finalize = _visible
    templates.filters |= {"seconds": _seconds, "clock": _clock, "n": _number, "short": short}
    templates.filters |= {"counted": counted, "bytes": amount_of_bytes, "told_apart": told_apart}
    templates.filters |= {"item": item_of, "size_of": size_of, "amounts": told, "paged": paged}
    templates.filters |= {"value": param_text, "ago": _ago, "spark": _spark, "around": _around}
    templates.filters["breakable"] = _breakable
    templates.globals |= {"link": link, "amount": shown, "RELATIONS": RELATIONS}
    templates.globals |= {"graph_address": _graph_address, "cells_of": _cells_of}
    templates.globals |= {"here": _here, "SIGNS": SIGNS, "URGENCY": URGENCY}
    templates.globals |= {"server": str(session.server), "local": session.on_demand}
    templates.globals |= {"VIEWS": VIEWS, "BOX": (layout.WIDTH, layout.HEIGHT)}


def _visible(value: object) -> object:
    """Control characters are spelled out, so that an id cannot reorder the text around it."""
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if plain and not str(value).isprintable() else value


def _here(**changes: object) -> str:
    """A link to this page, with some of its query changed. None drops a part."""
    return link(quote(request.path), request.args.to_dict() | changes)


def link(path: str, query: Mapping[str, object]) -> str:
    given = {name: str(value) for name, value in query.items() if value}
    return f"{path}?{urlencode(given, errors='surrogateescape')}".removesuffix("?")


def _breakable(id: str) -> Markup:
    """A long id wraps between its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[\[,/])", printable(id)))


def _graph_address(name: str) -> str:
    if re.fullmatch(r"\w[\w .-]*", name):
        return f"/graphs/{quote(name)}"
    return link("/graphs/-", {"name": name})


def _cells_of(runs: Sequence[PastRun], task: str) -> list[Cell | None]:
    return [run.tasks.get(task) for run in runs]


def _spark(cells: Sequence[Cell | None]) -> str:
    """The points of a line through their durations, in a box of 100 by 20."""
    times = {at: cell.seconds for at, cell in enumerate(cells) if cell and cell.seconds}
    step, longest = 100 / max(1, len(cells) - 1), max(times.values(), default=0)
    return " ".join(f"{at * step:.0f},{20 - 20 * each / longest:.1f}" for at, each in times.items())


def _ago(time: float, now: float) -> str:
    seconds = max(1, round(now - time))
    if seconds >= 86400:
        return _clock(time)[:16]
    return f"{duration(seconds if seconds < 60 else seconds // 60 * 60)} ago"


def _around(text: str, sought: str) -> list[str]:
    """Every second part is a match."""
    return re.split(f"({re.escape(sought)})", text, flags=re.I | re.A) if sought else [text]


def _seconds(seconds: float) -> str:
    return f"{max(0.0, seconds) * 1000:.0f}ms" if seconds < 0.9995 else duration(seconds)


def _clock(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _number(number: float) -> str:
    return f"{number:,.12g}"
