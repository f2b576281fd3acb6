"""One HTTP request to a webhook. Its URL is a secret, so no message quotes it."""

from base64 import b64encode
from http.client import HTTPException
from string import punctuation
from typing import Final
from urllib import request
from urllib.parse import quote, unquote_to_bytes, urlsplit

from dagdispatch.version import __version__

TIMEOUT: Final = 10.0


def post(url: str, id: str, body: bytes) -> str | None:
    """None if the receiver took it; otherwise what went wrong."""
    # With only these handlers there is no other scheme, and no redirect is followed.
    opener = request.OpenerDirector()
    opener.add_handler(request.ProxyHandler())
    opener.add_handler(request.HTTPHandler())
    opener.add_handler(request.HTTPSHandler())
    opener.add_handler(request.UnknownHandler())
    try:
        with opener.open(_request(url, id, body), timeout=TIMEOUT) as response:
            return None if 200 <= response.status < 300 else f"status {response.status}"
    except (OSError, HTTPException, ValueError) as error:
        # The text of some of these quotes the URL.
        cause = getattr(error, "reason", None)
        cause = cause if isinstance(cause, OSError) else error
        return getattr(cause, "strerror", None) or type(cause).__name__


def _request(url: str, id: str, body: bytes) -> request.Request:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"dagdispatch/{__version__}",
        "Idempotency-Key": id,
    }
    if credentials:
        pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {b64encode(pair).decode()}"
    path, query = (quote(part, safe=punctuation) for part in (parts.path, parts.query))
    target = parts._replace(netloc=host, path=path, query=query, fragment="")
    return request.Request(target.geturl(), body, headers, method="POST")
