"""The variables and the directory that a task starts with."""

import os
import re
from collections.abc import Mapping
from typing import Final

from dagdispatch.model.task import SET_FOR_EACH_TASK, Task
from dagdispatch.state.server import Server
from dagdispatch.worker.endings import TaskError

_SERVER_URLS: Final = ("DAGDISPATCH_REDIS_URL", "RQ_REDIS_URL")


def _has_password(url: str) -> bool:
    return "@" in url or "password=" in url


def task_environment(worker: Mapping[str, str], server: Server) -> dict[str, str]:
    """The worker's variables, without the server's password.

    They lead a task's own `dagdispatch` to the same server and namespace. Where that would take
    the password, `DAGDISPATCH_FLEET` keeps it from falling back on a private server.
    """
    kept = {
        name: value
        for name, value in worker.items()
        if not (
            SET_FOR_EACH_TASK.fullmatch(name) or (name in _SERVER_URLS and _has_password(value))
        )
    }
    kept["DAGDISPATCH_NAMESPACE"] = server.namespace
    if server.shared:
        kept["DAGDISPATCH_FLEET"] = server.label
    if server.shared and server.url:
        kept.pop("DAGDISPATCH_REDIS_URL", None)
        if not _has_password(server.url):
            kept["DAGDISPATCH_REDIS_URL"] = server.url
    return kept


def replace_environment(variables: Mapping[bytes, bytes]) -> None:
    now = vars(os.environ)["_data"]
    for name in now.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables.items() - now.items())


class Environment:
    """Takes a process from one task's `env` and `cwd` to the next task's."""

    def __init__(self, base: Mapping[str, str]) -> None:
        replace_environment({os.fsencode(name): os.fsencode(text) for name, text in base.items()})
        self._base = base
        self.declared: Mapping[str, str] = {}
        self.home = os.getcwd()
        self._home_descriptor = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))

    def changes(self, declared: Mapping[str, str]) -> list[str]:
        """The variables in which a task with this `env` differs from the last one."""
        last, base = self.declared, self._base
        if declared == last:
            return []
        names = {*last, *declared}
        return [n for n in names if declared.get(n, base.get(n)) != last.get(n, base.get(n))]

    def declare(self, declared: Mapping[str, str]) -> None:
        for name in self.changes(declared):
            if (value := declared.get(name, self._base.get(name))) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self.declared = declared

    def checked(self, task: Task) -> Mapping[str, str]:
        """The variables that a task declares."""
        env, cwd = task.env, task.cwd
        for name, value in env.items():
            if re.search("[\0\ud800-\udc7f\udd00-\udfff]", value):
                raise TaskError(f"cannot set the variable {name!r}: its value is not plain text")
        return {"PWD": os.path.realpath(os.path.join(self.home, cwd)), **env} if cwd else env

    def enter(self, cwd: str | None) -> None:
        os.fchdir(self._home_descriptor)
        if cwd:
            try:
                os.chdir(cwd)
            except OSError as error:
                where = os.path.join(self.home, cwd)
                raise TaskError(f"cannot enter its directory {where}: {error.strerror}") from None
