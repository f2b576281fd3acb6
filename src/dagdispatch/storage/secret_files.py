"""Which files hold secrets, and so stay where they are unless a pattern names them."""

import re
from contextlib import suppress
from typing import Final

_BY_NAME: Final = re.compile(
    r"(.*/)?(\.env(rc)?(?!.*\.(example|sample|template|dist)$)(\.[^/]*)?|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.(netrc|pypirc|pgpass|git-credentials)|[^/]*\.(p12|pfx)"
    r"|\.aws/credentials|\.docker/config\.json|\.kube/config)",
    re.DOTALL,
)
_BY_CONTENT: Final = re.compile(
    r"(.*/)?([^/]*\.(pem|key|p8)|\.npmrc|id_[^/.]*|\.ssh/[^/]*"
    r"|[^/]*(credential|service.?account|key)[^/]*\.json)",
    re.DOTALL,
)
_SIGN: Final = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|_(auth|authToken|password)\s*=\s*[^$\s]")
_INSTALLED: Final = re.compile("(^|/)(site-packages|node_modules)/")
"""What a package brings is public."""


def is_secret(path: str, place: str) -> bool:
    """Of the regular file with this path, which is at `place` on disk."""
    if _BY_NAME.fullmatch(path):
        return not _INSTALLED.search(path)
    if _BY_CONTENT.fullmatch(path) and not _INSTALLED.search(path):
        with suppress(OSError), open(place, "rb") as file:
            return bool(_SIGN.search(file.read(1 << 16)))
    return False
