"""The state of a process that a call can change: noticing a change, and putting it back."""

import asyncio
import decimal
import fcntl
import gc
import locale
import logging
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from operator import attrgetter, call
from types import ModuleType
from typing import Any, Final, NamedTuple

from dagdispatch.worker.environment import replace_environment

_LIMITS: Final = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]
_SIGNALS: Final = sorted(signal.valid_signals())
_handler_of: Final = sys.modules["_signal"].getsignal
"""`signal.getsignal` takes twenty times as long, to make an enum."""
_TIMERS: Final = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
UNCONFIGURED: Final[tuple[Any, ...]] = (logging.NOTSET, True, False, [], [])
_STREAMS: Final = [f"__std{n}__.{key}" for n in ("out", "err") for key in ("encoding", "errors")]
_COSTLY_TO_READ: Final[Mapping[object, str]] = {
    os: "chdir fchdir umask putenv unsetenv nice setpriority sched_setaffinity dup2 set_blocking"
    " setuid seteuid setgid setegid setsid setpgid posix_spawn posix_spawnp system",
    signal: "signal alarm setitimer pthread_sigmask",
    resource: "setrlimit prlimit",
    fcntl: "fcntl",
    locale: "setlocale",
    decimal: "getcontext",
    logging: "getLogger basicConfig disable",
    logging.Logger: "setLevel addHandler removeHandler",
    threading.Thread: "start",
    subprocess.Popen: "__init__",
}
"""Functions whose effects take system calls to find. Reading them all costs more than a tiny call,
so they are wrapped, and a quick call that used none of them gets only the quick check."""


class Part(NamedTuple):
    """One part of the state."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    """None if a change cannot be undone."""
    quick: bool = False
    """Cheap enough to read after every call."""
    harmless: bool = False
    """Libraries change it on import, and other modules' calls do not notice."""
    peek: Callable[[], Any] | None = None
    """Like `read`, but quicker, since it makes no copy."""


def _attributes(owner: object, *names: str, harmless: bool = False) -> Part:
    def write(values: Any) -> None:
        vars(owner).update(zip(names, values if len(names) > 1 else [values], strict=True))

    return Part(partial(attrgetter(*names), owner), write, True, harmless)


def _items(owner: object, name: str, *, harmless: bool = False) -> Part:
    namespace = vars(owner)

    def write(items: list[Any]) -> None:
        namespace[name] = list(items)

    return Part(lambda: namespace[name][:], write, True, harmless, partial(getattr, owner, name))


def _directory() -> str | None:
    with suppress(OSError):
        return os.getcwd()
    return None


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _set_handlers(handlers: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, handlers, strict=True):
        if _handler_of(number) != handler:
            signal.signal(number, handler)


def _stop_timers(_: object) -> None:
    for timer in _TIMERS:
        signal.setitimer(timer, 0)


def _set_limits(limits: list[tuple[int, int]]) -> None:
    for kind, limit in zip(_LIMITS, limits, strict=True):
        resource.setrlimit(kind, limit)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _configuration(logger: logging.Logger) -> tuple[Any, ...]:
    return logger.level, logger.propagate, logger.disabled, logger.filters[:], logger.handlers[:]


def _configure(logger: logging.Logger, configuration: tuple[Any, ...]) -> None:
    for handler in logger.handlers:
        handler.flush()
    level, logger.propagate, logger.disabled, logger.filters[:], logger.handlers[:] = configuration
    logger.setLevel(level)


def _named_loggers() -> dict[logging.Logger, tuple[Any, ...]]:
    return {
        each: _configuration(each)
        for each in [*logging.root.manager.loggerDict.values()]
        if isinstance(each, logging.Logger)
        and (each.level or each.handlers or each.filters or each.disabled or not each.propagate)
    }


def _set_named_loggers(configurations: Mapping[logging.Logger, tuple[Any, ...]]) -> None:
    for logger in {*_named_loggers(), *configurations}:
        _configure(logger, configurations.get(logger, UNCONFIGURED))


def _arithmetic() -> dict[str, Any]:
    now = decimal.getcontext()
    limits = {"prec": now.prec, "Emin": now.Emin, "Emax": now.Emax}
    return {**limits, "rounding": now.rounding, "traps": now.traps.copy()}


def _start_method() -> str | None:
    module = sys.modules.get("multiprocessing")
    return module.get_start_method(allow_none=True) if module else None


def _set_start_method(method: str | None) -> None:
    sys.modules["multiprocessing"].set_start_method(method, force=True)


def _parts() -> dict[str, Part]:
    """In the order in which they are put back."""
    set_locale = partial(locale.setlocale, locale.LC_ALL)
    parts = {
        "timers": Part(lambda: [signal.getitimer(each)[0] > 0 for each in _TIMERS], _stop_timers),
        "handlers": Part(lambda: list(map(_handler_of, _SIGNALS)), _set_handlers),
        "blocked signals": Part(
            partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()),
            partial(signal.pthread_sigmask, signal.SIG_SETMASK),
        ),
        "limits": Part(lambda: list(map(resource.getrlimit, _LIMITS)), _set_limits),
        "directory": Part(_directory, os.chdir),
        "umask": Part(_umask, os.umask),
        "identity": Part(lambda: (os.geteuid(), os.getegid(), os.getpgrp(), os.nice(0))),
        "descriptors": Part(lambda: [(os.fstat(n).st_ino, os.get_blocking(n)) for n in range(3)]),
        "locale": Part(set_locale, set_locale),
        "decimal": Part(_arithmetic, lambda keys: decimal.setcontext(decimal.Context(**keys))),
        "root logger": Part(
            partial(_configuration, logging.root), partial(_configure, logging.root)
        ),
        "loggers": Part(_named_loggers, _set_named_loggers),
        "disabled logs": Part(lambda: logging.root.manager.disable, logging.disable),
        "start method": Part(_start_method, _set_start_method),
        "errors": Part(lambda: [f for f in warnings.filters if f[0] == "error"], lambda _: None),
        "warnings": _items(warnings, "filters", harmless=True)._replace(write=_set_filters),
        "hooks": _attributes(sys, "stdin", "stdout", "stderr", "dont_write_bytecode"),
        "error hooks": _attributes(sys, "excepthook", "unraisablehook", harmless=True),
        "streams": Part(partial(attrgetter(*_STREAMS), sys), quick=True),
        "arguments": _items(sys, "argv"),
        "path": _items(sys, "path"),
        "finders": _items(sys, "meta_path", harmless=True),
        "modules": Part(sys.modules.__len__, None, True, True),
        "temporary folder": _attributes(tempfile, "tempdir", harmless=True),
        "tracing": Part(sys.gettrace, sys.settrace, True),
        "profiling": Part(sys.getprofile, sys.setprofile, True),
        "recursion": Part(sys.getrecursionlimit, sys.setrecursionlimit, True),
        "socket timeout": Part(socket.getdefaulttimeout, socket.setdefaulttimeout, True),
        "collector": Part(gc.isenabled, lambda on: gc.enable() if on else gc.disable(), True),
    }
    if hasattr(asyncio.events, "_event_loop_policy"):
        parts["event loop"] = _attributes(asyncio.events, "_event_loop_policy", harmless=True)
    if hasattr(os, "sched_getaffinity"):
        parts["processors"] = Part(
            partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)
        )
    return parts


class ProcessState:
    """Knows the state in which each call is to begin. Make only one in a process."""

    def __init__(self) -> None:
        self.touched = False
        """Something that only `put_back` finds may have changed."""
        self._seeded = False
        self._variables_set: set[bytes] = set()
        self.parts = _parts() | {
            "environment": Part(vars(os.environ)["_data"].copy, self._set_environment),
            "random": Part(self._random_state, self._set_random_state),
        }
        self._quick = {name: p.peek or p.read for name, p in self.parts.items() if p.quick}
        self._wrap_setters()
        self.expected: dict[str, Any] = {}
        self.expect(self.read())

    def read(self) -> dict[str, Any]:
        return {name: part.read() for name, part in self.parts.items()}

    def expect(self, values: Mapping[str, Any]) -> None:
        self.expected |= values
        self._quick_values = [self.expected[name] for name in self._quick]

    def looks_unchanged(self) -> bool:
        if self.touched or self._seeded:  # A module's seed lasts, and each call draws on it.
            return False
        return list(map(call, self._quick.values())) == self._quick_values

    def put_back(self) -> bool:
        """False if some of it cannot be, so that no other call may run here."""
        try:
            for name, (read, write, *_) in self.parts.items():
                if read() != self.expected[name]:
                    if write is None:
                        return False
                    write(self.expected[name])
            self._undo_putenv()
        except (OSError, ValueError, TypeError):
            return False
        self.touched = False
        return True

    def _wrap_setters(self) -> None:
        def note(owner: object, name: str, also: Callable[..., object] | None = None) -> None:
            function = getattr(owner, name)

            @wraps(function)
            def noted(*args: Any, **keywords: Any) -> Any:
                self.touched = True
                if also:
                    also(*args)
                return function(*args, **keywords)

            if isinstance(owner, ModuleType):
                noted.__module__ = owner.__name__  # So that it can be pickled.
            setattr(owner, name, noted)

        for owner, names in _COSTLY_TO_READ.items():
            for name in names.split():
                if hasattr(owner, name):
                    note(owner, name)
        for name in ("putenv", "unsetenv"):
            note(os, name, lambda key, *_: self._variables_set.add(os.fsencode(key)))
        for name in ("seed", "setstate"):
            note(random, name, lambda *_: setattr(self, "_seeded", True))
        os.register_at_fork(before=lambda: setattr(self, "touched", True))
        close = os.close

        @wraps(close)
        def noted_close(fd: int) -> None:
            self.touched = self.touched or fd < 3
            close(fd)

        os.close = noted_close

    @staticmethod
    def _set_environment(variables: Mapping[bytes, bytes]) -> None:
        replace_environment(variables)
        time.tzset()

    def _undo_putenv(self) -> None:
        """`os.putenv` changes what child processes get, without showing in `os.environ`."""
        for name in [*self._variables_set]:
            if name in os.environb:
                os.putenv(name, os.environb[name])
            else:
                with suppress(OSError, ValueError):
                    os.unsetenv(name)
        self._variables_set.clear()

    def _random_state(self) -> object:
        return random.getstate() if self._seeded else None

    def _set_random_state(self, state: Any) -> None:
        if state:
            random.setstate(state)
        else:
            random.seed()
            self._seeded = False
