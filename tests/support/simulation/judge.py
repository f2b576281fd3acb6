"""The invariants, judged from the store alone. It shares only the bare rules with the engine."""

import json
from collections import Counter
from functools import cache
from itertools import combinations_with_replacement

from dagdispatch.model.rules import RULES, Tally
from dagdispatch.model.states import FINISHED, IN_FLIGHT
from tests.support.simulation.graphs import BUDGET, CAP, EARLY


def counts_as(run, task):
    state = run.state(task)
    if state == "failed" and run.tasks[task].allow_failure:
        return "success"
    return "failed" if state == "cancelled" else state


def verdicts(run, task):
    """What its rule says for each way in which its open dependencies can end."""
    needs = run.needs(task)
    ended = [counts_as(run, each) for each in needs if run.state(each) in FINISHED]
    return _verdicts(run.tasks[task].trigger, tuple(ended), len(needs)) if needs else {"run"}


@cache
def _verdicts(trigger, ended, needs):
    futures = combinations_with_replacement(Tally._fields, needs - len(ended))
    return {RULES[trigger](Tally(**Counter(ended + more))) for more in futures}


def may_start(run, task):
    definition, waits_for = run.tasks[task], []
    if definition.trigger not in EARLY:
        waits_for += run.needs(task)
    if definition.finally_:
        waits_for += [t for t in run.members(run.groups[task]) if not run.tasks[t].finally_]
    return verdicts(run, task) == {"run"} and all(run.state(t) in FINISHED for t in waits_for)


class Judge:
    def __init__(self, store):
        self.store = store
        self.attempts = {}
        self.seen = Counter()
        """How often each kind of thing happened, to show what the histories cover."""

    def ran(self, job, task, attempt):
        earlier = self.attempts.get((job.run, task), 0)
        polled = self.store.runs[job.run].tasks[task].poll
        assert attempt > earlier or (polled and attempt == earlier), (
            "an attempt's number is used again"
        )
        self.attempts[job.run, task] = attempt

    def before_commit(self, changes):
        self._check_results(changes)
        for run, own in changes.runs.items():
            stored = self.store.runs[run]
            states = dict(own.before)
            for _, task, state, _, text in own.events:
                if task:
                    steered = text in ("reset", "marked")
                    assert states[task] not in FINISHED or steered, "a finished task changed"
                    states[task] = state
                self.seen[text if text in ("reset", "marked", "worker lost") else state] += 1
            self.seen["dropped"] += len(own.dropped)
            # New members count on from the attempts of the last ones, if those are still known.
            for task in own.dropped:
                if not stored.record(task).attempts:
                    self.attempts.pop((run, task), None)
        self.seen["batch"] += sum(len(new.job.tasks) > 1 for new in changes.opened)

    def _check_results(self, changes):
        for own in changes.runs.values():
            for task, result in own.results.items():
                if token := result and json.loads(result).get("token"):
                    job = self.store.jobs.get(token)
                    assert job, "a late result was accepted"
                    assert task in job.tasks, "a late result was accepted"

    def after_commit(self, changes, now):
        if changes.moves or changes.closed or changes.amended:
            self._check_jobs()
        for job, attempts, *_ in changes.opened:
            for task in job.tasks:
                run = self.store.runs[job.run]
                assert not (run.notes(task).alone and job.quick), "a lost task is batched again"
                self._check_start(run, task, now, not attempts)
        for run, own in changes.runs.items():
            stored = self.store.runs[run]
            states = [record.state for record in stored.records.values()]
            recount = {state: states.count(state) for state in own.counts.states}
            recount["pending"] += len(stored.tasks) - len(states)
            assert own.counts.states == recount, "the counts differ from a recount"
            if own.header and stored.header.ended is not None:
                self._check_ending(stored)

    def _check_jobs(self):
        store = self.store
        jobs = store.jobs.values()
        with_job = sorted((job.run, task) for job in jobs for task in job.tasks)
        in_flight = sorted(
            (name, task)
            for name, run in store.runs.items()
            for task, record in run.records.items()
            if record.state in IN_FLIGHT
        )
        assert with_job == in_flight, "the jobs are not those of the tasks in flight"
        # The tasks of a batch run in turn, so any one stands for all.
        tasks = []
        for job in filter(lambda job: job.tasks, jobs):
            own = [store.runs[job.run].tasks[task] for task in job.tasks]
            assert len({repr((t.mutex, t.category, t.resources)) for t in own}) == 1
            tasks.append(own[0])
        assert sorted(m for t in tasks for m in t.mutex) == sorted(store.locks), "wrong locks"
        assert sum(task.category == "capped" for task in tasks) <= CAP, "a cap is exceeded"
        assert sum(task.resources.get("gb", 0) for task in tasks) <= BUDGET, "a budget is exceeded"
        for name, flying in Counter(job.run for job in jobs).items():
            assert flying <= (store.runs[name].spec.limits.max_parallel or flying), "maxParallel"

    @staticmethod
    def _check_start(run, task, now, claimer):
        definition, notes = run.tasks[task], run.notes(task)
        assert may_start(run, task), f"{task} starts early"
        assert notes.retry_at <= now + 1e-6, "a retry does not wait for its delay"
        assert notes.failures <= definition.retries, "too many retries"
        assert bool(claimer) == definition.external, "the wrong party has a task"
        if not claimer:  # A claim may be followed by a cancel or a pause within one commit.
            assert not run.halts(task), "a task starts in a stopped run"
            assert run.header.state != "paused", "a task starts in a paused run"

    def check_nothing_waits_in_vain(self, run, free_queues, now):
        """Ask when the engine has nothing left to do."""
        if run.header.state != "running" or run.spec.limits.max_parallel:
            return
        for task in run.tasks.values():
            limited = task.mutex or task.category or task.resources or task.external
            if run.state(task.id) == "pending" and task.queue in free_queues and not limited:
                notes = run.notes(task.id)
                if notes.members is None and notes.retry_at <= now:
                    assert not may_start(run, task.id), f"{task.id} waits beside a free slot"

    def _check_ending(self, run):
        assert all(run.state(task) in FINISHED for task in run.tasks), "a run ends too soon"
        assert run.header.state == (run.header.stopping or _outcome(run, None)), "a false outcome"
        for task in run.tasks:
            notes = run.notes(task)
            assert (task in run.results) == notes.has_result, "a stray or missing result"
            if owner := run.groups[task]:
                assert run.notes(owner).members is not None, "a member is an orphan"
            if not notes.how and run.state(task) != "cancelled":
                _check_follows_from_its_inputs(run, task)


def _outcome(run, group):
    states = {
        "cancelled" if run.state(task) == "cancelled" else counts_as(run, task)
        for task in run.members(group)
    }
    if states & {"failed", "blocked"}:
        return "failed"
    return "cancelled" if "cancelled" in states else "success"


def _check_follows_from_its_inputs(run, task):
    record, notes = run.record(task), run.notes(task)
    (verdict,) = verdicts(run, task)
    assert verdict in ("run", record.state), f"{task} is {record.state} against its rule"
    assert verdict != "run" or record.state != "blocked", f"{task} is blocked against its rule"
    if notes.members is not None:
        assert record.state == _outcome(run, task), f"{task} disagrees with its members"
    for each in run.lineage(task) if record.queued else ():
        for need in run.needs(each) if run.tasks[each].trigger not in EARLY else ():
            assert run.record(need).ended <= record.queued, f"{task} rests on a replaced {need}"
