"""Starts `python -m dagdispatch` as a fork of a process that has loaded it, which takes a tenth
of the time. It is a real process in all else. Where it would differ, a new Python is started."""

import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from dagdispatch.local import spawning

ROOT = str(Path(__file__).parents[2])
_COMMAND = [sys.executable, "-m", "dagdispatch"]
_POOL = "(pool)"
_READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "LD_")
_line = None
_sending = threading.Lock()


@contextmanager
def opened():
    """Outside it, as in the benchmarks, every process is a new Python."""
    global _line
    if not hasattr(os, "pidfd_open"):
        yield
        return
    _line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        words = [sys.executable, "-P", __file__, str(theirs.fileno())]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        nursery = subprocess.Popen(
            words, env=env, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
        )
    with nursery, _line:
        yield
    _line = None


def start(command, cwd, env, output, errors):
    """In a session of its own, with no input."""
    if _suits(command, env):
        return Fork(command, cwd, env, output, errors)
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
    return subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams)


def run(command, cwd, env, text=True, timeout=60, **options):
    """Like `subprocess.run` with `capture_output`."""
    if options or not _suits(command, env):
        options |= {"text": text, "timeout": timeout} | (
            {} if "input" in options else {"stdin": subprocess.DEVNULL}
        )
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, **options)
    mode = "w+" if text else "w+b"
    with tempfile.TemporaryFile(mode) as output, tempfile.TemporaryFile(mode) as errors:
        process = Fork(command, cwd, env, output, errors)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        output.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(
            command, process.returncode, output.read(), errors.read()
        )


def fork_pools(patch):
    """Start the pools of this process's local runs so too, for tests that make very many."""
    spawn, pools = spawning._spawn, []

    def forked(module, home, descriptors, env=None):
        if module != "pool" or not _suits(_COMMAND, os.environ):
            return spawn(module, home, descriptors, env)
        pools[:] = [pool for pool in pools if pool.poll() is None]
        with home.log.open("ab") as log:
            pool = Fork(
                [*_COMMAND, _POOL, str(home.root)], "/", dict(os.environ), log, log, descriptors
            )
        pools.append(pool)
        return None

    patch.setattr(spawning, "_spawn", forked)


def _suits(command, env):
    def early(variables):
        return {
            n: v for n, v in variables.items() if n.startswith(_READ_AT_START) and n != "PYTHONPATH"
        }

    same = early(env) == early(os.environ) and env.get("PYTHONPATH", ROOT) == ROOT
    return _line and command[:3] == _COMMAND and same


class Fork:
    """As much of a `Popen` as the tests use."""

    def __init__(self, command, cwd, env, output, errors, more=()):
        self.args, self.returncode = command, None
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        orders = json.dumps([command[3:], str(cwd), env]).encode()
        with theirs, _sending:
            socket.send_fds(
                _line, [orders], [theirs.fileno(), output.fileno(), errors.fileno(), *more]
            )
        self.pid = int(self._news.recv(99))
        self._waiting = threading.Lock()

    def wait(self, timeout=None):
        with self._waiting:
            if self.returncode is None:
                poll = select.poll()
                poll.register(self._news, select.POLLIN)
                if not poll.poll(timeout and 1000 * timeout):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._news:
                    self.returncode = int(self._news.recv(99))
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(line):
    """Returns only in a fork, with its orders."""
    children = {}
    while True:
        for ready in select.select([line, *children], [], [])[0]:
            if ready in children:
                pid, news = children.pop(ready)
                with suppress(BrokenPipeError):
                    os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os.close(news), os.close(ready)
                continue
            orders, descriptors, *_ = socket.recv_fds(line, 1 << 20, 4)
            if not orders:
                sys.exit()
            news, output, errors, *more = descriptors
            if not (pid := os.fork()):
                os.setsid()
                os.write(news, b"%d" % os.getpid())
                os.dup2(output, 1), os.dup2(errors, 2)
                line.close()
                for each in more:
                    os.dup2(each, 3)
                os.closerange(3 + len(more), 1024)
                return json.loads(orders)
            for each in descriptors[1:]:
                os.close(each)
            children[os.pidfd_open(pid)] = pid, news


def _main():
    import dagdispatch

    for module in pkgutil.walk_packages(dagdispatch.__path__, "dagdispatch."):
        if not module.name.endswith("__main__") and ".dashboard." not in module.name:
            import_module(module.name)
    gc.freeze()
    words, cwd, env = _serve(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, number in (("stdout", 1), ("stderr", 2)):  # The old ones know other files.
        stream = open(number, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})
    tempfile.tempdir = None
    if words[:1] == [_POOL]:
        pool = import_module("dagdispatch.local.pool")
        pool.main(pool.Home(words[1]), 3)
        return
    sys.path[:0] = [os.getcwd(), *filter(None, [env.get("PYTHONPATH")])]
    sys.argv[1:] = words
    runpy.run_module("dagdispatch", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
