"""A dispatcher without I/O, around the real engine. It knows only what the store holds."""

from random import Random
from types import SimpleNamespace

from dagdispatch.dispatcher.questions import answer_questions
from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.readiness import steering
from dagdispatch.readiness.engine import Engine
from dagdispatch.readiness.resets import finish_reset
from dagdispatch.readiness.run import Run
from dagdispatch.store.messages import decode_row

FROM_WORKERS = ("claimed", "report", "returned")


class Leader:
    def __init__(self, store, rng, now):
        self.store, self.rng = store, rng
        self.engine = engine = Engine(Random(rng.random()), now, store.fence)
        self.under_way = {}
        # The parts of a term that `answer_questions` uses.
        self.chores = self
        self.runs = SimpleNamespace(reader=self)
        self.loader = SimpleNamespace(infos={}, children=self.children)
        for stored in store.runs.values():
            if stored.header.ended is None:
                self.load(stored)
        for _, category, until in store.cooling:
            if until > now:
                engine.admission.warm(category)
                engine.cool_at(category, until)
        for ticket in store.tickets.values():
            engine.restore(engine.runs[ticket.run], ticket)

    def result(self, run, task):
        return self.store.runs[run].result(task)

    def children(self, run):
        return self.store.runs[run.id].graph.settings.children

    def start(self, run, chore, size=0):
        self.engine.occupy(run)
        self.under_way[run] = chore

    def load(self, stored):
        run = Run(self.engine, stored.spec, stored.header, lambda row: decode_row(row).task)
        self.engine.add(run)
        self.loader.infos[run.id] = stored.graph.settings
        self.start(run, self._load(run, stored))

    def turn(self, now, slots):
        """One step. Returns its decisions, the messages still to apply, and the claims made."""
        engine = self.engine
        engine.now = now
        for queue, count in slots.items():
            engine.admission.queue(queue).slots = count
        answer_questions(self)
        for run, chore in tuple(self.under_way.items()):
            if any(next(chore, True) for _ in range(self.rng.choice((1, 1, 2, 50)))):
                del self.under_way[run]
                engine.release(run)
        deferred, waiting, claims = [], set(), []
        for message in self.store.inbox:
            if message[0] in waiting or not self._apply(claims, *message):
                waiting.add(message[0])
                deferred.append(message)
        decisions = engine.step()
        engine.ended.clear()
        return decisions, deferred, claims

    @property
    def idle(self):
        engine = self.engine
        return not (self.under_way or engine.asking or engine.unfinished_business)

    def _apply(self, claims, run_id, action, args, options):
        engine = self.engine
        run = engine.runs.get(run_id)
        if run and run.busy:
            return False
        if action in FROM_WORKERS:
            getattr(engine, action)(*args, **options)
        elif run is None and action in ("retry", "mark"):
            if not any(ended.id == run_id for ended in engine.ended):
                self.load(self.store.runs[run_id])
            return False
        elif run:
            try:
                answer = getattr(steering, action)(run, *args, **options)
            except (RefusedError, NotFoundError):
                return True
            if action == "claim":
                claims += [job.ticket for job in answer]
            if run.header.reset:
                self.start(run, finish_reset(run))
        return True

    def _load(self, run, stored):
        for row in self.rng.sample(list(stored.rows.values()), len(stored.rows)):
            decoded = decode_row(row)
            run.add(decoded.task, decoded.position, decoded.rank, decoded.group, row)
        yield
        jobs = {task: job for job in self.engine.jobs_of(run) for task in job.tasks}
        for task, record in stored.records.items():
            run.restore(task, record)
            if record.state == "running":
                jobs[task].worker, jobs[task].started = record.worker, record.started
        yield from finish_reset(run)
        if run.share.in_flight:
            self.engine.stop_halted_jobs(run)
