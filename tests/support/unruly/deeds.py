"""Calls that describe their process and then disturb it. Each is also run in a fresh Python."""

import asyncio
import contextvars
import ctypes
import decimal
import gc
import io
import locale
import logging
import multiprocessing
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
from concurrent.futures import ThreadPoolExecutor

VARIABLE = contextvars.ContextVar("variable", default="unset")
POOL = ThreadPoolExecutor(2)
JOURNAL = open(os.environ["JOURNAL"], "a")  # noqa: SIM115
LIBC = ctypes.CDLL(None)
LIBC.getenv.restype = ctypes.c_char_p


def look():
    os.umask(umask := os.umask(0))
    names = ("REGION", "ITEM", "LEAKED", "STAGE", "HOME")
    named = logging.getLogger("named")
    return {
        "variables": [os.environ.get(name) for name in names],
        "variables of C": [repr(LIBC.getenv(name.encode())) for name in names],
        "directory": os.getcwd(),
        "umask": umask,
        "handlers": [str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGUSR1)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "timer": signal.getitimer(signal.ITIMER_REAL)[0] > 0,
        "limit": resource.getrlimit(resource.RLIMIT_FSIZE),
        "nice": os.nice(0),
        "logging": [logging.root.level, len(logging.root.handlers), logging.root.manager.disable],
        "logger": [named.level, len(named.handlers), named.propagate],
        "threads": [each.name for each in threading.enumerate() if each.name == "left"],
        "path": "/nowhere" in sys.path,
        "arguments": sys.argv[1:],
        "recursion": sys.getrecursionlimit(),
        "third": str(decimal.Decimal(1) / 3),
        "variable": VARIABLE.get(),
        "seeded": random.random() == random.Random(7).random(),
        "zone": time.strftime("%z"),
        "locale": locale.setlocale(locale.LC_NUMERIC),
        "temporary": tempfile.gettempdir(),
        "warnings": sum(each[0] == "error" for each in warnings.filters),
        "socket": socket.getdefaulttimeout(),
        "collector": gc.isenabled(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "blocking": os.get_blocking(1),
        "hash": hash("text") if "PYTHONHASHSEED" in os.environ else None,
        "fake": "fake" in sys.modules,
    }


def late(text):
    time.sleep(0.02)
    print(text)


def set_zone():
    os.environ["TZ"] = "EST5"
    time.tzset()


def feed_a_child():
    child = subprocess.Popen(["sh", "-c", "sleep 0.05; sort"], stdin=subprocess.PIPE)
    child.stdin.write(b"b\na\n")


DEEDS = {
    "nothing": lambda: None,
    "print": lambda: print("no newline", end=""),
    "printf": lambda: LIBC.printf(b"from C"),
    "journal": lambda: JOURNAL.write("entry\n"),
    "set": lambda: os.environ.update(LEAKED="1", REGION="moon"),
    "unset": lambda: os.environ.pop("HOME"),
    "putenv": lambda: os.putenv("LEAKED", "1"),
    "chdir": lambda: os.chdir("/"),
    "umask": lambda: os.umask(0o777),
    "handler": lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
    "block": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]),
    "alarm": lambda: signal.alarm(100),
    "soft limit": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, -1)),
    "hard limit": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30)),
    "nice": lambda: os.nice(1),
    "basicConfig": lambda: (logging.basicConfig(level="INFO"), logging.info("told")),
    "logger": lambda: logging.getLogger("named").addHandler(logging.StreamHandler()),
    "disable": lambda: logging.disable(),
    "thread": lambda: threading.Thread(target=late, args=["thread"], name="left").start(),
    "daemon": lambda: threading.Thread(target=signal.pause, name="left", daemon=True).start(),
    "executor": lambda: POOL.submit(late, "executor"),
    "process": lambda: multiprocessing.get_context("fork").Process(target=late, args="p").start(),
    "reader": feed_a_child,
    "path": lambda: sys.path.insert(0, "/nowhere"),
    "argv": lambda: sys.argv.append("--flag"),
    "recursion": lambda: sys.setrecursionlimit(5000),
    "decimal": lambda: setattr(decimal.getcontext(), "prec", 3),
    "variable": lambda: VARIABLE.set("set"),
    "seed": lambda: random.seed(7),
    "zone": set_zone,
    "locale": lambda: locale.setlocale(locale.LC_NUMERIC, "C.UTF-8"),
    "tempdir": lambda: setattr(tempfile, "tempdir", "/"),
    "warnings": lambda: warnings.simplefilter("error", UserWarning),
    "socket": lambda: socket.setdefaulttimeout(1),
    "collector": gc.disable,
    "start method": lambda: multiprocessing.set_start_method("spawn"),
    "swap stdout": lambda: setattr(sys, "stdout", io.StringIO()),
    "close stdout": lambda: sys.stdout.close(),
    "silence": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
    "non-blocking": lambda: os.set_blocking(1, False),
    "asyncio.run": lambda: asyncio.run(asyncio.sleep(0)),
    "fake module": lambda: sys.modules.update(fake=sys),
    "exit": lambda: sys.exit(3),
}


def do(deed):
    seen = look()
    print("looked")
    DEEDS[deed]()
    return seen


def import_late():
    import sets_on_import  # noqa: F401

    return look()


def set_then_import(region):
    os.environ["REGION"] = region
    import imported_late

    return imported_late.REGION
