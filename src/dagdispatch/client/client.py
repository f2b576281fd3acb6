"""The way in for programs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from dagdispatch.client.handle import RunHandle
from dagdispatch.errors import UsageError
from dagdispatch.local.session import LocalSession
from dagdispatch.model.graph import Graph
from dagdispatch.queries.fleet import Operations
from dagdispatch.queries.views import Status
from dagdispatch.session import Session

if TYPE_CHECKING:
    from dagdispatch.queries.runs import RunPage
    from dagdispatch.queries.times import When
    from dagdispatch.schedules.backfills import Backfill
    from dagdispatch.schedules.history import History
    from dagdispatch.schedules.schedules import Scheduling
    from dagdispatch.submission.forecast import Forecast


class Client(Operations):
    """Submits and finds runs on one server. Threads may share it."""

    def __init__(self, url: str | None = None, namespace: str | None = None) -> None:
        url = url or os.environ.get("DAGDISPATCH_REDIS_URL")
        namespace = namespace or os.environ.get("DAGDISPATCH_NAMESPACE")
        self.session = Session.at(url, namespace) if url else LocalSession(namespace)

    def submit(
        self,
        graph: Graph,
        *,
        params: Mapping[str, Any] | None = None,
        key: str | None = None,
        goal: str | Sequence[str] = (),
        exec: str | Sequence[str] | None = None,
        fail_fast: bool = False,
        no_cache: bool = False,
        slots: int | None = None,
        plugins: Sequence[str] = (),
        detach: bool = False,
        resume: str | None = None,
        ship: bool = False,
        offer: Mapping[str, object] | None = None,
        external: bool = False,
        cancel_on_exit: bool = False,
        say: Callable[[str], object] = lambda _: None,
    ) -> RunHandle:
        """Start a run and return at once. With a `key` that a kept run has, return that run.

        `resume` names an earlier run whose unchanged successes to keep. A local run gets `slots`
        and an `offer` of its own, loads `plugins` (modules or .py files) and, unless `detach`, is
        cancelled if this process is killed or its `wait` is interrupted. `say` is told, a line at
        a time, the notes on the graph and what a shipped run has sent.
        """
        from dagdispatch.manifest.prepare import with_external  # Reading a run needs neither.
        from dagdispatch.submission.submit import submit

        if detach and cancel_on_exit:
            raise UsageError("A run cannot both be detached and end with its submitter.")
        start: Callable[..., tuple[str, bool]] = submit
        if resume is not None:
            from dagdispatch.schedules.resuming import resubmit

            start = resubmit
        run, joined = start(
            self.session,
            with_external(graph, exec) if external else graph,
            params=params,
            key=key,
            goal=goal,
            exec=exec,
            fail_fast=fail_fast,
            no_cache=no_cache,
            slots=slots,
            plugins=plugins,
            detach=detach,
            resume=resume,
            ship=ship,
            offer=offer,
            say=say,
        )
        handle = RunHandle(self.session, run, joined=joined)
        if cancel_on_exit and not joined:
            handle.cancel_on_exit()
        return handle

    def run(self, run: str | None = None) -> RunHandle:
        """The run with this id, unique prefix, key or `SCHEDULE@TICK`; with none, the latest."""
        return RunHandle(self.session, self.session.runs.find(run))

    def runs(self, limit: int = 20) -> list[Status]:
        """The latest runs, newest first."""
        return self.find_runs(limit=limit).runs

    def find_runs(
        self,
        name: str | None = None,
        *,
        state: str | None = None,
        since: When | None = None,
        until: When | None = None,
        params: Mapping[str, Any] | None = None,
        limit: int = 20,
        after: str | None = None,
    ) -> RunPage:
        """A page of the runs that fit, newest first. For the next, give its `next` as `after`.

        `name` is a graph's or a schedule's. `state` may also be `late` or `approval`.
        """
        from dagdispatch.queries.runs import find_runs  # Reading one run needs none of it.

        return find_runs(
            self.session,
            name,
            state=state,
            since=since,
            until=until,
            params=params,
            limit=limit,
            after=after,
        )

    def delete_runs(self, older_than: float) -> list[str]:
        """Delete the runs that ended more than so many seconds ago. Give their ids."""
        if not (isinstance(older_than, int | float) and older_than >= 0):
            raise UsageError(f"older_than is a number of seconds, not {older_than!r}.")
        if self.session.is_unused():
            return []
        runs, before = self.session.runs, self.session.channel.now() - older_than
        deleted = [run for run in runs.ended_before(before) if runs.delete(run)]
        if deleted:
            self.session.remove_files(deleted)
        return deleted

    def delete_cache(self) -> None:
        """Forget every cached success of this namespace."""
        from dagdispatch.storage.collection import delete_unused, empty_cache

        if not self.session.is_unused():
            empty_cache(self.session.storage)
            if self.session.on_demand:  # A shared server's dispatcher sees to that.
                delete_unused(self.session.storage, 0)

    def plan_cached(
        self,
        graph: Graph,
        *,
        params: Mapping[str, Any] | None = None,
        goal: str | Sequence[str] = (),
        exec: str | Sequence[str] | None = None,
        ship: bool = False,
    ) -> dict[str, Forecast]:
        """Which tasks a `submit` would run and why, from the cache as it stands."""
        from dagdispatch.manifest.prepare import prepare
        from dagdispatch.submission.forecast import forecast

        return forecast(self.session, prepare(graph, params, goal, exec, ship=ship))

    @property
    def schedules(self) -> Scheduling:
        from dagdispatch.schedules.schedules import Scheduling  # Most clients need no calendar.

        return Scheduling(self.session)

    def backfill(
        self,
        schedule: str,
        from_: When,
        to: When,
        *,
        max_runs: int = 1,
        redo: Literal["failed", "all"] | None = None,
        dry_run: bool = False,
        seen: str | None = None,
    ) -> Backfill:
        """Give each of the schedule's ticks in that range a run, unless it has had one.

        It returns at once. Locally, runs start only during its `wait`, or `schedule run`.
        """
        from dagdispatch.schedules.backfills import start

        return start(
            self.session,
            schedule,
            from_,
            to,
            max_runs=max_runs,
            redo=redo,
            dry_run=dry_run,
            seen=seen,
        )

    def cancel_backfills(
        self,
        schedule: str,
        from_: When | None = None,
        to: When | None = None,
        *,
        seen: str | None = None,
    ) -> int:
        """Cancel their runs, and start no more. Give how many ticks that was."""
        from dagdispatch.schedules.backfills import cancel

        return cancel(self.session, schedule, from_, to, seen)

    def history(
        self, name: str, *, since: When | None = None, runs: int = 30, ticks: int = 60
    ) -> History:
        """How a graph's or a schedule's tasks have fared, with its last `runs` and `ticks`."""
        from dagdispatch.schedules.history import history

        return history(self.session, name, since=since, runs=runs, ticks=ticks)

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
