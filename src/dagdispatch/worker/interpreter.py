"""A process that runs calls, each as a fresh `python` would, except that modules stay loaded.

What a module does to the process on import stays, and the process then serves that module alone.
What a call does is put back; where it cannot be, the process is `spent`.
"""

import atexit
import builtins
import ctypes
import gc
import importlib
import io
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from inspect import getclosurevars
from types import FrameType
from typing import IO, Any, Final

from dagdispatch.worker import calls, current, leftovers
from dagdispatch.worker.endings import Ending, exit_code
from dagdispatch.worker.environment import Environment
from dagdispatch.worker.imports import Imports, prefer_own_modules
from dagdispatch.worker.process_state import UNCONFIGURED, ProcessState
from dagdispatch.worker.site import SlotFolder

_SLOW: Final = 0.0005
"""A call that took longer gets the whole check, which also finds what compiled code changed."""
_AFFECT_IMPORTS: Final = ("environment", "directory", "path")
_BOOTSTRAP: Final[Any] = vars(importlib)["_bootstrap"]
_EXECUTOR_EXITS: Final[list[Any]] = vars(threading)["_threading_atexits"]
_flush_c_streams: Final = ctypes.PyDLL(None).fflush


class _TooLate(BaseException):
    """A call's module has changed what modules of earlier calls rest on."""


def _is_pooled(thread: threading.Thread) -> bool:
    """Whether it belongs to an executor, tqdm or compiled code, and so never ends by itself."""
    origin = getattr(getattr(thread, "_target", None), "__module__", None) or thread.__module__
    return (
        origin.startswith(("concurrent.futures", "tqdm."))
        or type(thread).__name__ == "_DummyThread"
    )


def _is_pythons_own(handler: Any) -> bool:
    """Whether an exit handler of `threading` comes from `concurrent.futures`.

    Each is wrapped in a partial or, in later Pythons, a lambda.
    """
    function = getattr(handler, "func", None) or getclosurevars(handler).nonlocals.get("func")
    return str(getattr(function, "__module__", "")).startswith("concurrent.")


def _stop_executors() -> None:
    while _EXECUTOR_EXITS:
        _EXECUTOR_EXITS.pop()()


class Interpreter:
    def __init__(
        self,
        environment: Environment,
        folder: str,
        cwd: str | None,
        shipped: SlotFolder | None = None,
    ) -> None:
        """`folder` is that of the calls' graph file, from the worker's or the `shipped` one."""
        self._shipped = shipped
        self.spent = self.stopped = False
        self._used = False
        self._environment = environment
        self._place = folder, cwd
        self._pid = os.getpid()
        self._call: str | None = None
        """The `module:function` that is running."""
        self._only: str | None = None
        """If an import changed the process: the only module or function that it still serves."""
        self._moved = False
        """An import changed its folder."""
        self._modules: list[str] = []
        self._files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self._futures: set[Future[Any]] = set()
        self._residents = set(threading.enumerate())
        self._set_on_import: dict[ContextVar[Any], Any] = {}
        self._shed_the_worker()
        self._imports = Imports()
        self._state = ProcessState()
        self._install_hooks()

    def prepare(self, env: Mapping[str, str], path: Sequence[str], modules: Sequence[str]) -> None:
        """Become the process of a task with this `env`, and import the worker's `modules`."""
        environment, (folder, cwd) = self._environment, self._place
        self.spent = True
        environment.declare(env)
        time.tzset()
        sys.path[:] = dict.fromkeys([*path, *map(os.path.abspath, sys.path)])
        prefer_own_modules(path)
        self._state.expect(self._state.read())
        for module in modules:
            self._imports.packages.add(module.partition(".")[0])
            importlib.import_module(module)
        environment.enter(cwd)
        added = env.get("PYTHONPATH", "").split(os.pathsep)
        own = [os.path.normpath(os.path.join(environment.home, folder))] if folder else path
        first = [*own, *(os.path.abspath(each) for each in added if each)]
        sys.path[:] = dict.fromkeys([*first, *sys.path])
        prefer_own_modules(first)
        self._state.expect(self._state.read())
        self.spent = False

    def serves(self, call: str, folder: str, cwd: str | None, env: Mapping[str, str]) -> bool:
        """Whether this process can make the call. If so, it has switched to `env` and `cwd`."""
        if (folder, cwd) != self._place or (
            self._only and self._only not in (call, call.partition(":")[0])
        ):
            return False
        if (env or self._environment.declared) and (changes := self._environment.changes(env)):
            if self._imports.depend_on(changes):
                return False
            self._environment.declare(env)
            self._state.expect({"environment": self._state.parts["environment"].read()})
        if cwd and not self._moved:  # An earlier task may have removed it, or made it anew.
            self._environment.enter(cwd)
        return True

    @property
    def project_files(self) -> dict[str, tuple[int, ...] | None]:
        files = self._imports.files.items()
        return {path: stamp for path, stamp in files if path.isprintable()}

    def is_stale(self) -> bool:
        return self._imports.have_changed()

    def run(self, call: str, work: Callable[[], Ending]) -> Ending | None:
        """Do `work`, which makes `call`, and end it as a program would.

        None if the call turned out to need a fresh process.
        """
        began, self._call = time.monotonic(), call
        try:
            try:
                ending = copy_context().run(work)
            except _TooLate:
                self.spent, self._call = True, None
                return None
            except BaseException as error:
                ending = self._raised(error)
            thorough = self._state.touched or time.monotonic() - began > _SLOW
            if thorough and os.getpid() != self._pid:  # The task forked, and its child came back.
                self._flush()
                os._exit(exit_code(*ending))
            if thorough and not self.spent:
                self._join_threads()
            self._call = None
        except calls.Stopped as error:
            ending, self._call = self._raised(error), None
        self._used = True
        try:
            self._flush()
            if self._set_on_import:
                for variable, value in self._set_on_import.items():
                    variable.set(value)
                self._set_on_import.clear()
            if self._shipped and (thorough or not self._shipped.watch.is_quiet()):
                self.spent = self.spent or self._shipped.has_open_files()
            if thorough or not self._state.looks_unchanged():
                self.spent = self.spent or leftovers.has_children() or not self._state.put_back()
        except Exception:  # It closed or replaced something that these need.
            self.spent = True
        return ending

    def _raised(self, error: BaseException) -> Ending:
        if isinstance(error, calls.Stopped):
            self.spent = True
        return calls.raised(error)

    def end(self) -> None:
        """What Python does at exit, for all that calls have made. The worker's own is left."""
        _stop_executors()
        atexit._run_exitfuncs()
        with suppress(Exception):
            self._flush()
        for name in reversed(self._modules):
            # This closes its open files. A gzip file, say, is unreadable until then.
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            for key in [key for key, value in namespace.items() if isinstance(value, io.IOBase)]:
                del namespace[key]
        gc.collect()
        for file in [*self._files]:
            with suppress(Exception):
                file.close()
        _flush_c_streams(None)

    def _join_threads(self) -> None:
        while True:
            left = [t for t in threading.enumerate() if not (t in self._residents or _is_pooled(t))]
            if awaited := [thread for thread in left if not thread.daemon]:
                if not all(map(_is_pythons_own, _EXECUTOR_EXITS)):
                    self.spent = True  # Such a library, as joblib, ends its threads only at exit.
                    _stop_executors()
                awaited[0].join()
            elif self._futures:
                wait([*self._futures], timeout=0.05)
            else:
                self.spent = self.spent or bool(left)  # Only an exit ends a daemon thread.
                return

    def _flush(self) -> None:
        _flush_c_streams(None)
        for file in [*self._files] if self._files else ():
            with suppress(OSError, ValueError):
                file.flush()
        sys.stdout.flush()
        sys.stderr.flush()  # Either raises if the call has closed it.

    def _shed_the_worker(self) -> None:
        """Undo what a fresh `python` would not have inherited."""
        del sys.argv[1:]
        tempfile.tempdir = None
        atexit._clear()
        atexit.register(logging.shutdown)
        vars(weakref.finalize)["_registry"].clear()
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _install_hooks(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        os.register_at_fork(after_in_child=self._leave_child_alone)
        # Python calls this for each module that is not loaded yet. It has no public hook for that.
        self._find_and_load, _BOOTSTRAP._find_and_load = _BOOTSTRAP._find_and_load, self._import
        self._real_open = builtins.open
        builtins.open = io.open = self._open  # type: ignore[assignment]
        current.on_use = self._context_used
        submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

        @wraps(submit)
        def noted_submit(*args: Any, **keywords: Any) -> Future[Any]:
            future = submit(*args, **keywords)
            if not self._imports.importing:
                self._state.touched = True
                self._futures.add(future)
                future.add_done_callback(self._futures.discard)
            return future

        ThreadPoolExecutor.submit = noted_submit  # type: ignore[method-assign]

    def _stop(self, number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        if not self._call:
            signal.raise_signal(number)
        self.spent = self.stopped = True
        calls.show_stop(frame)
        raise calls.Stopped

    def _leave_child_alone(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _context_used(self) -> None:
        """A module that reads the context on import is right for one attempt only."""
        self.spent = self.spent or self._imports.importing

    def _open(self, file: Any, mode: str = "r", *args: Any, **keywords: Any) -> IO[Any]:
        writes = any(letter in mode for letter in "wax+")
        if isinstance(file, int):
            self._state.touched |= file < 3
        elif self._imports.importing and not writes:
            self._imports.note_opened(os.fsdecode(file))
        opened: IO[Any] = self._real_open(file, mode, *args, **keywords)
        if writes:
            self._files.add(opened)
        return opened

    def _import(self, name: str, *args: Any) -> Any:
        if name in sys.modules or self._imports.importing:
            return self._find_and_load(name, *args)
        module = (self._call or "").partition(":")[0]
        if named := f"{module}.".startswith(f"{name}."):
            self._imports.packages.add(name.partition(".")[0])
        before, threads, context = self._state.read(), set(threading.enumerate()), copy_context()
        _BOOTSTRAP._find_and_load, loaded = self._find_and_load, False
        written = self._shipped and self._shipped.watch.take()
        read, files = {*self._imports.read_on_import}, len(self._imports.files)
        try:
            with self._imports.watching() as new:
                found = self._find_and_load(name, *args)
            loaded = True
            return found
        finally:
            _BOOTSTRAP._find_and_load = self._import
            self._modules += new
            if self._shipped and self._shipped.watch.works:
                # The next attempt may not have the files that the import made.
                self.spent |= (made_files := self._shipped.watch.take())
                if written or made_files:
                    self._shipped.mark_written()
            self._residents |= set(threading.enumerate()) - threads
            self._set_on_import |= {
                variable: value
                for variable, value in copy_context().items()
                if variable not in context or context[variable] is not value
            }
            if changed := self._keep_effects(before, new):
                self._only = module if named else self._call
                self._moved |= "directory" in changed
                # The next call of a function might not import the project's module.
                self.spent |= not loaded or (not named and len(self._imports.files) > files)
                now = self._state.parts["environment"].read()
                variables = {
                    os.fsdecode(key) for key, _ in now.items() ^ before["environment"].items()
                }
                self._imports.read_on_import |= variables
                if (
                    named
                    and self._used
                    and (variables & read or (files and changed & {"path", "directory"}))
                ):
                    raise _TooLate

    def _keep_effects(self, before: Mapping[str, Any], new: list[str]) -> set[str]:
        """Keep what an import changed in the process. Name the parts that other calls would
        notice."""
        state, noticeable = self._state, set()
        changed_by_call = {name for name in before if before[name] != state.expected[name]}
        if new and not changed_by_call.isdisjoint(_AFFECT_IMPORTS):
            self.spent = True  # The next call might have found or made another module.
        for name, value in state.read().items():
            if value != before[name]:
                harmless = state.parts[name].harmless
                if name == "loggers":  # A package may set up its own.
                    own = {module.partition(".")[0] for module in new}
                    changed = (each for each in value if value[each] != before[name].get(each))
                    harmless = all(
                        each.name.partition(".")[0] in own or value[each][:3] == UNCONFIGURED[:3]
                        for each in changed
                    )
                if not harmless:
                    noticeable.add(name)
                if name not in changed_by_call:
                    state.expect({name: value})
                elif not harmless:
                    self.spent = True
        return noticeable
