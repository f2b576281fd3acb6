"""Which files hold secrets, and so stay where they are unless a pattern names them."""

import re
from contextlib import suppress
from typing import Final

_BY_NAME: Final = re.compile(
    r"(.*/)?((?![^/]*(example|sample|template|dist))\.env(rc)?([-_.][^/]*)?"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|\.(netrc|pypirc|pgpass|git-credentials)|[^/]*\.(p12|pfx)"
    r"|\.aws/credentials|\.docker/config\.json|\.kube/config)",
    re.DOTALL,
)
_KEY: Final = rb"-----BEGIN [A-Z ]*PRIVATE KEY"
_BY_CONTENT: Final = (
    (
        r"[^/]*\.(pem|key|p8)|\.npmrc|\.ssh/[^/]*",
        _KEY + rb"|_(auth|authToken|password)\s*=\s*[^$\s]",
    ),
    (
        r"[^/]*\.env",
        rb"(?i)(key|token|secret|pass(word|wd)?|credentials?)\s*=[ \t]*[^$\s]|:[^/\s]+@",
    ),
    (r"[^/]*\.json", rb'"' + _KEY),
    (r"\.?[^/.]*", rb"\A\s*" + _KEY),
)
_SIGNS: Final = [(re.compile(f"(.*/)?({n})", re.DOTALL), re.compile(s)) for n, s in _BY_CONTENT]
_LARGEST_KEY: Final = 1 << 16
_INSTALLED: Final = re.compile("(^|/)(site-packages|node_modules)/")
"""What a package brings is public."""


def is_secret(path: str, place: str) -> bool:
    """Of the regular file with this path, which is at `place` on disk."""
    if _BY_NAME.fullmatch(path):
        return not _INSTALLED.search(path)
    sign = next((sign for names, sign in _SIGNS if names.fullmatch(path)), None)
    if sign and not _INSTALLED.search(path):
        with suppress(OSError), open(place, "rb", buffering=0) as file:
            return bool(sign.search(file.read(_LARGEST_KEY)))
    return False
