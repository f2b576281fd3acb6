"""Callables that the worker's tests run."""

import asyncio
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from dagdispatch import Fail, Skip, context


def nothing():
    pass


def echo(value):
    return value


async def echo_later(value):
    await asyncio.sleep(0)
    return value


def say(text):
    print(text, end="")


def misbehave(how):
    errors = {"raise": ValueError("no\nrows"), "skip": Skip("not today"), "fail": Fail("hopeless")}
    if how in errors:
        raise errors[how]
    return {
        "exit": lambda: sys.exit(3),
        "_exit": lambda: os._exit(0),
        "segfault": lambda: ctypes.string_at(0),
        "lambda": lambda: lambda: 1,
    }[how]()


def make_a_mess():
    os.environ["LEAKED"] = "1"
    del os.environ["PATH"]
    os.chdir("/")
    sys.stdout.close()


def look_around():
    print("seen")
    return [os.getcwd(), os.environ.get("LEAKED"), os.environ.get("DECLARED"), "PATH" in os.environ]


def describe():
    me = context()
    return [me.task_id, me.attempt, me.params, me.matrix, me.item, me.inputs, me.run_dir.is_dir()]


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


def spin_in_c(pid_file):
    """Deaf to SIGTERM, holding the GIL, with a child in a session of its own."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(pid_file).write_text(f"{os.getpid()} {child.pid}\n")
    re.match("(a+)+$", "a" * 80 + "b")


def fork_twice():
    if pid := os.fork():
        os.waitpid(pid, 0)
    return bool(pid)


def leave_behind(pid_file, daemon):
    child = subprocess.Popen(["sleep", "600"], start_new_session=daemon)
    Path(pid_file).write_text(f"{child.pid}\n")
    return "done"


def big_after_a_mark():
    from tests.support.marks import marked

    return marked(result="x" * 10**6)


def inputs_after_a_gate():
    from dagdispatch import context
    from tests.support.marks import mark

    mark("start", "late")
    while not os.path.exists(f"{os.environ['MARKS']}.late"):
        time.sleep(0.02)
    mark("end", "late")
    return context().inputs["count"]["result"]
