"""Which project a graph belongs to. Projects share no cache entries."""

import os
import re
import subprocess
from contextlib import suppress

from dagdispatch.disk import graph_folder
from dagdispatch.model.graph import Settings

NO_REMOTE = "(no remote)"


def project_of(settings: Settings) -> str:
    folder = os.path.realpath(graph_folder(settings.path or "") or ".")
    if not settings.named:
        return folder
    remote, within = _remote(folder), _git(folder, "rev-parse", "--show-prefix")
    return f"{settings.name} {within} {remote or NO_REMOTE}"


def _remote(folder: str, depth: int = 0) -> str:
    """The same in every clone, however it was cloned, and with no credentials."""
    listed = _git(folder, "config", "--local", "--get-regexp", r"^remote\..*\.url$").splitlines()
    urls = dict(line.partition(" ")[::2] for line in listed)
    url = urls.get("remote.origin.url") or next(iter(urls.values()), "")
    local = url.removeprefix("file://")
    if os.path.isabs(local):
        has_work = os.path.exists(f"{local}/.git") or os.path.basename(local) == ".git"
        return _remote(local, depth + 1) if has_work and depth < 5 else os.path.realpath(local)
    return re.sub(r"^\w+://|[^/]*@|\.git/?$|/$", "", url).replace(":", "/", 1)


def _git(folder: str, *words: str) -> str:
    with suppress(OSError):
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, check=False)
        return done.stdout.decode(errors="replace").strip()
    return ""
