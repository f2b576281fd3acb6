"""One run, as a program holds it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from dagdispatch.client import commands
from dagdispatch.client.awaiting import await_ready, claim_within
from dagdispatch.client.commands import ask, tell
from dagdispatch.errors import RefusedError, UsageError, WaitTimeoutError
from dagdispatch.model.records import Event
from dagdispatch.model.results import loaded
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED
from dagdispatch.queries.following import Events, follow_output, whole_output
from dagdispatch.queries.output import GROUPED, PREFIXED, as_bytes, laid_out, stands_for_others
from dagdispatch.queries.overview import overview
from dagdispatch.queries.report import TimeReport, make_report
from dagdispatch.queries.results import require_bytes, whole
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import ClaimedTask, Overview, Status, TaskView, Why
from dagdispatch.queries.why import Explainer
from dagdispatch.session import Session

if TYPE_CHECKING:
    from dagdispatch.debugging.replay import Replayed
    from dagdispatch.storage.pull import Pulled

_POLL: Final = 1.0


class RunHandle:
    def __init__(
        self, session: Session, run: str, *, joined: bool = False, seen: str | None = None
    ) -> None:
        self.session = session
        self.id = run
        self.joined = joined
        """`submit` started nothing, since this run had its key."""
        self._seen = seen
        """Its commands are refused once the run is no longer so. See `model.seen`."""

    def __repr__(self) -> str:
        return f"<run {self.id} on {self.session.server}>"

    def status(self) -> Status:
        return Status.of(self.session.runs.summary(self.id))

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the run has ended. It rides out a short outage of the server."""
        try:
            return self._wait(timeout)
        except KeyboardInterrupt:
            if self.session.hosts(self.id):
                with suppress(RefusedError):
                    self.cancel()
            raise

    def _wait(self, timeout: float | None) -> Status:
        until = None if timeout is None else time.monotonic() + timeout
        while True:
            left = _POLL if until is None else min(_POLL, until - time.monotonic())
            summary = self.session.await_ending(self.id, left, until)
            if summary.header.ended is not None:
                self.session.await_exit_handlers(self.id)
                return Status.of(summary)
            if left <= 0:
                raise WaitTimeoutError(f"Run {self.id} has not ended after {timeout:g} s.")

    def overview(self) -> Overview:
        """The status, with what runs, what failed, and what waits and why."""
        return overview(self.session, self.id)

    def why(self, task: str) -> Why:
        """Why a task waits, or ended as it did."""
        return Explainer(self.session, self.id).why(task)

    def task(self, task: str) -> TaskView:
        """One task, with its result and causes."""
        tasks = self._tasks()
        view = tasks.one(task)
        return tasks.with_results({task: replace(view, causes=tasks.causes(view))})[task]

    def tasks(self, *, results: bool = True) -> dict[str, TaskView]:
        """Every task, in the file's order."""
        tasks = self._tasks()
        return tasks.with_results(tasks.all()) if results else tasks.all()

    def report(self) -> TimeReport:
        """Where the time went; so far, if the run has not ended."""
        return make_report(self.session, self.id)

    def result(self, task: str, *, unpickle: bool = False) -> Any:
        """A task's result; for a matrix, a list. It is an error unless the task succeeded.

        A Python value comes in its JSON form, or with `unpickle` as itself. That can run any code.
        """
        load = partial(whole, self.session.storage, unpickle=unpickle)
        return loaded(self._tasks().result(task), load)

    def pull(
        self,
        tasks: str | Sequence[str] = (),
        *,
        to: str | os.PathLike[str] = ".",
        force: bool = False,
        run_dir: bool = False,
    ) -> "Pulled":
        """Write the files that a shipped run, or these of its tasks, changed into a folder.

        Without `force` it is refused if that would replace a file that differs from the one that
        was sent. With `run_dir` it takes the files in the run's `DAGDISPATCH_RUN_DIR` instead.
        """
        from dagdispatch.queries.files import pull_run  # Reading a run needs none of it.

        named = [tasks] if isinstance(tasks, str) else tasks
        return pull_run(self.session, self.id, named, os.fspath(to), force=force, run_dir=run_dir)

    def logs(self, task: str | None = None, attempt: int | None = None) -> bytes:
        """Both streams of the task's latest attempt, or of the given one.

        A line stands in for any part that was cut, or is gone. With no task, or one that stands
        for others, it is their `output`.
        """
        return b"".join(self.stream_logs(task, attempt))

    def stream_logs(self, task: str | None = None, attempt: int | None = None) -> Iterator[bytes]:
        """The same, a part at a time."""
        if task is None or (attempt is None and stands_for_others(self.session, self.id, task)):
            return self._all_of(task, attempt, GROUPED, follow=False)
        return map(as_bytes, whole_output(self.session, self.id, task, attempt))

    def follow_logs(self, task: str | None = None, attempt: int | None = None) -> Iterator[bytes]:
        """The task's output as it comes, until the task, or the given attempt, has ended."""
        if task is None or (attempt is None and stands_for_others(self.session, self.id, task)):
            return self._all_of(task, attempt, PREFIXED, follow=True)
        return map(as_bytes, follow_output(self.session, self.id, task, attempt))

    def _all_of(
        self, task: str | None, attempt: int | None, mode: str, *, follow: bool
    ) -> Iterator[bytes]:
        if attempt is not None:
            raise UsageError("An attempt belongs to one task. Name it.")
        return self.output(() if task is None else task, mode=mode, follow=follow)

    def output(
        self, tasks: str | Sequence[str] = (), *, mode: str = GROUPED, follow: bool = False
    ) -> Iterator[bytes]:
        """What these tasks and their members wrote, or all tasks; with `follow`, until they end.

        It is `grouped` under a heading for each attempt, or each line is `prefixed` with its id.
        """
        named = [tasks] if isinstance(tasks, str) else tasks
        return laid_out(self.session, self.id, named, mode, follow=follow)

    def debug(
        self,
        task: str,
        *,
        pdb: bool = False,
        shell: bool = False,
        code: str | os.PathLike[str] | None = None,
        stdout: int | None = None,
        say: Callable[[str], object] = lambda _: None,
    ) -> "Replayed":
        """Run a task again in a child of this process, with what it had and today's code.

        `code` is the project's folder, and `stdout` a descriptor for the task's output. `say` is
        told what is used, and which limits are not held. The run's results are unpickled.
        """
        from dagdispatch.debugging.replay import replay  # It loads the worker.

        folder = None if code is None else os.fspath(code)
        return replay(
            self.session, self.id, task, pdb=pdb, shell=shell, code=folder, stdout=stdout, say=say
        )

    def events(self, *, follow: bool = False) -> Iterator[Event]:
        """Every transition so far or, with `follow`, until the run has ended."""
        events = Events(self.session, self.id)
        return events.until_the_end() if follow else events.so_far()

    def cancel(self, *, force: bool = False) -> bool:
        """Stop what runs and start nothing more, apart from `finally` tasks unless `force`.

        Like `pause` and `resume`, it returns False if no dispatcher is there to answer. The
        request is then recorded, and the next dispatcher applies it.
        """
        return tell(self.session, self.id, "cancel", force=bool(force), seen=self._seen)

    def cancel_on_exit(self) -> None:
        """Have the run cancelled if this process exits or dies before it has ended."""
        from dagdispatch.client.ties import Tie

        Tie(self.session, self.id)

    def delete(self) -> None:
        """Remove a run that has ended, with its results, logs and folder."""
        runs = self.session.runs
        if not runs.delete(self.id):
            state = runs.summary(self.id).header.state
            raise RefusedError(f"Run {self.id} is {state}. Cancel it, or wait for it, first.")
        self.session.remove_files([self.id])

    def pause(self) -> bool:
        """Start nothing more until `resume`. What runs goes on."""
        return tell(self.session, self.id, "pause", seen=self._seen)

    def resume(self) -> bool:
        return tell(self.session, self.id, "resume", seen=self._seen)

    def retry(
        self,
        from_: str | Sequence[str] = (),
        slots: int | None = None,
        detach: bool = False,
        *,
        current_env: bool = False,
    ) -> int:
        """Run again what failed, and `from_` with its descendants. Returns how many tasks.

        A cached success whose files have changed is run again too.
        A local run that had variables which are not set here is refused, unless `current_env`.
        """
        self.session.check_options(slots)
        named = [from_] if isinstance(from_, str) else from_
        redo = [view.id for name in named for view in self._tasks().named(name)]
        status = self.status()
        undone = any(status.counts[state] for state in (FAILED, BLOCKED, CANCELLED))
        info, stale = self.session.runs.summary(self.id).info, []
        due = redo or undone or status.state == CANCELLED
        if due and status.ended and info.project and not info.shipment.snapshot:
            from dagdispatch.submission.stale import stale_successes  # Only a cached task needs it.

            stored = self.session.runs.all_rows(self.id), self.session.runs.all_records(self.id)
            stale = stale_successes(self.session, info, *stored)
        if due and info.shipment.snapshot:
            require_bytes(self.session, self.id)
        current_env = current_env or bool(status.ended and not due)
        with self.session.reopening(self.id, slots, detach=detach, current_env=current_env):
            if not due:
                return 0
            return ask(
                self.session, self.id, "retry", tasks=redo, stale=stale, seen=self._seen
            ).reset

    def mark(
        self,
        task: str,
        state: str,
        result: Any = None,
        token: str | None = None,
        wait: float | None = None,
        *,
        force: bool = False,
        current_env: bool = False,
    ) -> None:
        """Make a task success, failed or skipped. With a `token`, only while that claim lasts.

        With `wait`, an external task gets that many seconds to become ready, and one that has
        ended is not overruled. Only `force` overrules an external task that someone has claimed
        or decided. `current_env` is as for `retry`.
        """
        text = commands.checked_mark(state, result)
        if wait is not None:
            await_ready(self.session, self.id, task, wait)
        self._tasks().one(task)
        with self.session.reopening(self.id, None, detach=True, current_env=current_env):
            ask(
                self.session,
                self.id,
                "mark",
                tasks=[task],
                state=state,
                result=text,
                token=token,
                force=bool(force),
                seen=self._seen,
            )

    def claim(self, n: int = 1, lease: float | None = None, wait: float = 0) -> list[ClaimedTask]:
        """Take up to `n` ready external tasks. After `lease` seconds they can be claimed again.

        With none ready, it waits for one for up to `wait` seconds, or until the run ends.
        """
        return claim_within(self.session, self.id, n, lease, wait)

    def renew(self, token: str, lease: float | None = None) -> ClaimedTask:
        """Let a claim last `lease` seconds from now; by default, as long as it was last given."""
        return commands.renew(self.session, self.id, token, lease)

    def _tasks(self) -> Tasks:
        return Tasks(self.session.runs, self.id)
