"""What the templates may use. They escape markup themselves."""

from datetime import UTC, datetime
from typing import Final
from urllib.parse import urlencode

from flask import Flask, request
from markupsafe import Markup

from dagdispatch.dashboard import layout
from dagdispatch.dashboard.selection import VIEWS
from dagdispatch.phrases import counted, duration, printable
from dagdispatch.queries.mirror import URGENCY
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
    templates.filters |= {"seconds": _seconds, "clock": _clock, "n": _number, "short": _short}
    templates.filters["counted"] = counted
    templates.globals |= {"here": _here, "SIGNS": SIGNS, "URGENCY": URGENCY}
    templates.globals |= {"server": str(session.server), "local": session.on_demand}
    templates.globals |= {"VIEWS": VIEWS, "BOX": (layout.WIDTH, layout.HEIGHT)}


def _visible(value: object) -> object:
    """Control characters are spelled out, so that an id cannot reorder the text around it."""
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if plain and not str(value).isprintable() else value


def _here(**changes: object) -> str:
    """A link to this page, with some of its query changed. None drops a part."""
    query = {name: value for name, value in (request.args.to_dict() | changes).items() if value}
    return f"{request.path}?{urlencode(query)}".removesuffix("?")


def _seconds(seconds: float) -> str:
    return f"{max(0.0, seconds) * 1000:.0f}ms" if seconds < 0.9995 else duration(seconds)


def _clock(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _number(number: float) -> str:
    return f"{number:,.12g}"


def _short(text: str, most: int) -> str:
    """Cut in the middle: ids tend to differ at their end."""
    text, tail = printable(text), most // 3
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"
