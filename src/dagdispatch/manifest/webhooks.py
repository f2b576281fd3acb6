"""The value of `webhook`. No message quotes it, since a URL may hold a password or a token."""

import re
from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import urlsplit

from dagdispatch.manifest import values
from dagdispatch.manifest.values import BadValueError
from dagdispatch.model.states import EVENTS, USUAL_EVENTS

MOST: Final = 10
NAME: Final = "^[A-Za-z0-9_]{1,64}$"
_FORM: Final = "Write {url: https://HOST/PATH, on: [failed, late]}, or name: NAME in place of url."


def webhooks(value: Any) -> str | list[dict[str, Any]]:
    if isinstance(value, str):
        return _url(value)
    listed = value if isinstance(value, list | tuple) else [value]
    if len(listed) > MOST:
        raise BadValueError(f"lists more than {MOST}", "Have one receiver pass it on.")
    return [_one({"url": each} if isinstance(each, str) else each) for each in listed]


def _one(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or {*given} - {"on"} not in ({"url"}, {"name"}):
        raise BadValueError("takes either url or name, and perhaps on", _FORM)
    events = values.list_of(values.text)(given.get("on", USUAL_EVENTS))
    if not events or not {*events} <= {*EVENTS}:
        raise BadValueError("has an empty or unknown event in on", f"Use {', '.join(EVENTS)}.")
    if "url" in given:
        return {"url": _url(given["url"]), "on": events}
    if not re.fullmatch(NAME, name := values.text(given["name"])):
        hint = "The name oncall stands for the dispatcher's DAGDISPATCH_WEBHOOK_ONCALL."
        raise BadValueError("has a name that is not 1 to 64 letters, digits or _", hint)
    return {"name": name, "on": events}


def _url(value: Any) -> str:
    address = values.text(value)
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        # The address is not shown, because it may hold a password or a token.
        raise BadValueError("must be an http or https URL", "Write https://HOST/PATH.")
    return address
