"""Keeping secrets out of the output and the errors that leave a worker."""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Final
from urllib.parse import quote, quote_plus, unquote

from dagdispatch.model.references import WORKER_KEYS, Reference, task_references
from dagdispatch.state.codec import decode_task
from dagdispatch.state.messages import Attempt

SHORTEST: Final = 6
"""A shorter value is left, since it would match ordinary text."""
_NAMED_LIKE_A_SECRET: Final = re.compile(
    r"(SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|API_?KEY|(ACCESS|PRIVATE)_?KEY)S?(_|$)"
    r"|_(KEY|PASS|PWD|PAT|AUTH|DSN)$",
    re.IGNORECASE,
)
_NAMES_A_PLACE: Final = re.compile("_(FILE|PATH|DIR|URI|ENDPOINT)$", re.IGNORECASE)
_PASSWORD_IN_URL: Final = re.compile(r"://[^/@\s:]*:([^@\s]+)@|[?&]\w*password=([^&\s]+)")
_READS_A_VARIABLE: Final = re.compile(rb"\$\{\{(?:\s|\\[nrt])*env\b")


def _spellings(value: str) -> Iterator[str]:
    """The forms in which a secret may be printed: as it is, and by Python, JSON, `set -x` or a URL.

    Each line of a secret counts as one too.
    """
    for text in {value, *map(str.strip, value.splitlines())}:
        if len(text.strip()) >= SHORTEST:
            raw = os.fsencode(text)
            yield from (text, repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1])
            yield from (text.replace("'", "'\\''"), quote(raw, safe=""), quote_plus(raw))


class Secrets:
    """The values that one worker hides. Its slots share it."""

    def __init__(self, variables: Mapping[str, str], server_passwords: list[str]) -> None:
        self._variables = variables
        self._hidden: set[str] = set()
        self._lock = threading.Lock()
        self.stand_ins: Mapping[bytes, bytes] = {}
        """For each secret, what is shown in its place. Other threads read it, so it is replaced
        whole and never changed."""
        for password in server_passwords:
            self._hide(password, "[the server's password]")
        for name, value in variables.items():
            if _NAMED_LIKE_A_SECRET.search(name) and not _NAMES_A_PLACE.search(name):
                self._hide_variable(name)
            for found in _PASSWORD_IN_URL.finditer(value):
                self._hide(unquote(found[1] or found[2]), f"[the password in {name}]")
                self._hide(found[1] or found[2], f"[the password in {name}]")

    def learn(self, attempt: Attempt) -> None:
        """Hide the variables that a task is given, from now on: a module may keep them."""
        if _READS_A_VARIABLE.search(attempt.row):
            for root, path in task_references(decode_task(attempt.row), WORKER_KEYS):
                if root == "env":
                    self._hide_variable(str(path[0]))

    def mask(self, text: str) -> str:
        masker = Masker(self)
        data = masker.feed(text.encode(errors="backslashreplace")) + masker.feed(b"", last=True)
        return data.decode(errors="replace")

    def _hide_variable(self, name: str) -> None:
        if name not in self._hidden:
            self._hide(self._variables.get(name, ""), str(Reference("env", (name,))))
            self._hidden.add(name)

    def _hide(self, value: str, stand_in: str) -> None:
        new = dict.fromkeys(map(os.fsencode, _spellings(value)), os.fsencode(stand_in))
        with self._lock:
            self.stand_ins = {**new, **self.stand_ins}


class Masker:
    """Masks one stream. It holds back an end that may be the start of a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        stand_ins, data = self._secrets.stand_ins, self._held + data
        safe = len(data) if last else min((_partial(data, s) for s in stand_ins), default=len(data))
        parts, at = list[bytes](), 0
        if present := sorted((each for each in stand_ins if each in data), key=len, reverse=True):
            for found in re.finditer(b"|".join(map(re.escape, present)), data):
                if found.start() >= safe:
                    break
                parts += data[at : found.start()], stand_ins[found[0]]
                at = found.end()
        self._held = data[max(at, safe) :]
        return b"".join([*parts, data[at:safe]])


def _partial(data: bytes, secret: bytes) -> int:
    """Where the end of `data` begins to spell `secret`; the length of `data` if it does not."""
    at = max(0, len(data) - len(secret) + 1)
    while (at := data.find(secret[:1], at)) >= 0:
        if secret.startswith(data[at:]):
            return at
        at += 1
    return len(data)
