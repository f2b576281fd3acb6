"""What the templates may use. They escape markup themselves."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Final
from urllib.parse import quote, urlencode

from flask import Flask, request
from markupsafe import Markup

from dagdispatch.dashboard import layout
from dagdispatch.dashboard.labels import short, told_apart
from dagdispatch.dashboard.paging import paged
from dagdispatch.dashboard.selection import RELATIONS, VIEWS
from dagdispatch.model.offers import shown, size_of, told
from dagdispatch.phrases import amount_of_bytes, counted, duration, printable
from dagdispatch.queries.mirror import URGENCY
from dagdispatch.queries.tasks import item_of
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
    templates.filters |= {"value": _value, "around": _around}
    templates.globals |= {"link": link, "amount": shown, "RELATIONS": RELATIONS}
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


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _around(text: str, sought: str) -> list[str]:
    """Every second part is a match."""
    return re.split(f"({re.escape(sought)})", text, flags=re.I | re.A) if sought else [text]


def _seconds(seconds: float) -> str:
    return f"{max(0.0, seconds) * 1000:.0f}ms" if seconds < 0.9995 else duration(seconds)


def _clock(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _number(number: float) -> str:
    return f"{number:,.12g}"
