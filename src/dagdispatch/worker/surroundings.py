"""A slot's environment and directory, and keeping one task's changes from the next."""

import os
import sys
from collections.abc import Mapping

from dagdispatch.worker.endings import TaskError

_SERVER_URLS = ("DAGDISPATCH_REDIS_URL", "RQ_REDIS_URL")
_OUTER_TASK = ("DAGDISPATCH_PARAM_", "DAGDISPATCH_MATRIX_", "DAGDISPATCH_ITEM")


def _is_withheld(name: str, value: str) -> bool:
    """The server's password, and the values of a task that started this worker."""
    if name in _SERVER_URLS:
        return "@" in value or "password=" in value
    return name.startswith(_OUTER_TASK)


class Surroundings:
    def __init__(self) -> None:
        self.worker_env = dict(os.environ)
        """What `${{ env.NAME }}` reads."""
        for name, value in self.worker_env.items():
            if _is_withheld(name, value):
                del os.environ[name]
        # Going through os.environ costs more than all the rest of a tiny task.
        self.encoded_env: dict[bytes, bytes] = vars(os.environ)["_data"]
        self._clean_env = dict(self.encoded_env)
        sys.path[:] = map(os.path.abspath, sys.path)  # Imports must not follow a task's `cwd`.
        self._home = os.getcwd()
        self._home_descriptor = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._stdout, self._stderr = sys.stdout, sys.stderr

    def enter(self, env: Mapping[str, str], cwd: str | None) -> None:
        if cwd:
            try:
                os.chdir(cwd)
            except OSError as error:
                where = os.path.join(self._home, cwd)
                raise TaskError(f"cannot enter its directory {where}: {error.strerror}") from None
            os.environ["PWD"] = os.getcwd()
        for name, value in env.items():
            try:
                os.environ[name] = value
            except (OSError, ValueError) as error:
                raise TaskError(f"cannot set the variable {name!r}: {error}") from None

    def leave(self) -> None:
        os.fchdir(self._home_descriptor)
        if self.encoded_env != self._clean_env:
            for name in self.encoded_env.keys() - self._clean_env.keys():
                del os.environb[name]
            os.environb.update(self._clean_env.items() - self.encoded_env.items())
        if self._stdout.closed or self._stderr.closed:
            open_streams()
            self._stdout, self._stderr = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = self._stdout, self._stderr
        self._stdout.flush()
        self._stderr.flush()


def open_streams() -> None:
    """Write whole lines at once, so that they keep their order and outlast a crash."""
    sys.stdout, sys.stderr = (
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
