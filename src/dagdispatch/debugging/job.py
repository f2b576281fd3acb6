"""A job that reads a run as a worker's would, and stores nothing."""

import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from pathlib import PurePath
from typing import IO, Any, NamedTuple, TypeVar, cast

from msgspec import Raw

from dagdispatch.model.records import Record
from dagdispatch.model.results import Packed
from dagdispatch.model.states import PENDING, RUNNING
from dagdispatch.model.task import Task
from dagdispatch.session import Session
from dagdispatch.state.codec import encode
from dagdispatch.state.inputs import Reader
from dagdispatch.state.messages import Attempt, JobPayload, RunContext, Site
from dagdispatch.worker.endings import Ending, succeeded
from dagdispatch.worker.job import RunningJob, Setup
from dagdispatch.worker.relay import Requests
from dagdispatch.worker.results import Results, as_json

T = TypeVar("T")


class Scene(NamedTuple):
    """What is replayed, and where."""

    context: RunContext
    run: str
    task: Task
    attempt: int
    began: float | None
    variables: Mapping[str, str]
    """The terminal's, which `${{ env.NAME }}` reads."""
    scratch: str
    site: Site = Site()
    run_dir: tuple[str, str] | None = None
    """Of a run that was not shipped: its own folder, and the copy that the task gets."""
    own_path: tuple[str, ...] = ()
    """Of such a run: the folder to work in, and then others in which to look for modules."""


class _Fetching:
    """What `Results` asks of a slot's supervisor."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @contextmanager
    def get(self, handle: str, *, hands_back: bool) -> Iterator[IO[bytes]]:
        yield BytesIO(self._session.storage.read(handle))


class _AsItWas(Reader):
    """Reads other tasks as they were when the attempt began.

    A rule such as `one_success` lets it begin before all its inputs have ended.
    """

    def __init__(self, session: Session, began: float | None) -> None:
        super().__init__(session.server, session.channel)
        self._began = began

    def records(self, run: str, tasks: Sequence[str]) -> list[Record]:
        return [*map(self._then, super().records(run, tasks))]

    def _then(self, record: Record) -> Record:
        if self._began is None or (record.ended or 0) <= self._began:
            return record
        return Record(RUNNING if record.started and record.started <= self._began else PENDING)


def _relocated(value: Any, own: str, copy: str) -> Any:
    """A copy of `value` in which each text and path has `copy` in place of `own`."""

    class Rewriter(pickle.Pickler):
        def persistent_id(self, each: Any) -> Any:
            is_text = type(each) is str or isinstance(each, PurePath)
            if is_text and own in str(each):
                moved.append(type(each)(str(each).replace(own, copy)))
                return len(moved) - 1
            return None

    class Rereader(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            return moved[place]

    moved, stream = list[Any](), BytesIO()
    Rewriter(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return Rereader(BytesIO(stream.getvalue())).load() if moved else value


class _Results(Results):
    def __init__(self, requests: Requests, scene: Scene) -> None:
        super().__init__(requests, scene.run, scene.site)
        self._run_dir = scene.run_dir

    def localized(self, text: bytes) -> bytes:
        if self._run_dir:
            own, copy = map(os.fsencode, self._run_dir)
            text = text.replace(own, copy)
        return super().localized(text)

    def load(self, packed: Packed, *, unpickle: bool, hands_back: bool) -> Any:
        value = super().load(packed, unpickle=unpickle, hands_back=hands_back)
        return _relocated(value, *self._run_dir) if self._run_dir else value


class ReplayedJob(RunningJob):
    def __init__(self, session: Session, scene: Scene) -> None:
        task, requests = scene.task, cast(Requests, _Fetching(session))
        attempt = Attempt(task.id, scene.attempt, None, False, Raw(b""))
        context = Raw(encode(scene.context))
        payload = JobPayload("", scene.run, False, False, 0, context, [attempt], site=scene.site)
        setup = cast(Setup, scene)  # Only its `variables` are read, given the methods below.
        reader = _AsItWas(session, scene.began)
        super().__init__(payload, b"", setup, reader, requests, lambda *, on: None)
        self.has_references = True
        self._scene = scene

    @cached_property
    def results(self) -> Results:
        return _Results(self._requests, self._scene)

    @cached_property
    def task(self) -> Task:
        """With the paths in its item and params leading to the folders that it has here."""
        task = self._scene.task
        return task.with_keys(scope=json.loads(self.results.localized(encode(dict(task.scope)))))

    def ask(self, question: Callable[..., T], *args: object) -> T:
        return question(*args)

    def root_dir(self) -> str:
        return self._scene.run_dir[1] if self._scene.run_dir else super().root_dir()

    def expanded(self, task: Task) -> Task:
        """It is given no devices, so it sees those that the terminal does."""
        found = super().expanded(task)
        hidden = {"CUDA_VISIBLE_DEVICES"} - task.env.keys()
        return found.with_keys(env={n: v for n, v in found.env.items() if n not in hidden})

    def success(self, value: Any) -> Ending:
        try:
            return succeeded(as_json(value).decode())
        except (TypeError, ValueError, RecursionError):
            return succeeded(json.dumps(f"<{type(value).__name__}>"))
