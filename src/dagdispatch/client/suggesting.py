"""Commands that an explanation suggests."""

import os
import shlex

from dagdispatch.client.session import Session
from dagdispatch.store.keys import DEFAULT_NAMESPACE


def command(session: Session, *words: str) -> str:
    """A command to paste into this shell. It reaches the same server, and shows no password."""
    server, line = session.server, ["dagdispatch", *words]
    if session.local is None and server.url != os.environ.get("DAGDISPATCH_REDIS_URL"):
        line += "--redis-url", server.url if server.url == server.label else "URL"
    if server.namespace != (os.environ.get("DAGDISPATCH_NAMESPACE") or DEFAULT_NAMESPACE):
        line += "--namespace", server.namespace
    return shlex.join(line)
