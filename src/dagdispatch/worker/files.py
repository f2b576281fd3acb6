"""What a slot does around attempts that have files: those of a shipped run, and `outputs`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from posixpath import join, normpath
from typing import Final, Protocol, TypeVar

import psutil
from msgspec.structs import replace

from dagdispatch.caching.disks import Index
from dagdispatch.caching.outputs import dated_now
from dagdispatch.caching.sources import Sources
from dagdispatch.errors import MissingBlobError
from dagdispatch.model.references import expand_patterns
from dagdispatch.model.states import FAILED, SUCCESS, Detail, Outcome
from dagdispatch.model.task import Task
from dagdispatch.model.views import lists_inputs
from dagdispatch.phrases import quoted, some_quoted
from dagdispatch.state.codec import DamageError, decode_task, encode
from dagdispatch.state.inputs import Reader
from dagdispatch.state.messages import Attempt, JobPayload, Site
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import FILE, FOLDER, RUN_DIR, WORK, Entry, Tree, kind_of, store_tree
from dagdispatch.storage.views import (
    Changes,
    Contents,
    contents,
    fetched_with,
    shown,
    through_links,
    told,
)
from dagdispatch.storage.writer import Pins, PinsLostError, Writer
from dagdispatch.worker import changes
from dagdispatch.worker.depot import BRIEF_BEATS, Depot, WorkersPatience
from dagdispatch.worker.endings import NotStartedError, TaskError, lacks_outputs
from dagdispatch.worker.folders import instance_path
from dagdispatch.worker.job import RunningJob, Setup
from dagdispatch.worker.openings import CAN_TELL
from dagdispatch.worker.paths import Paths, check_agreement, folder_in_view, patterns_in_view
from dagdispatch.worker.relay import Requests
from dagdispatch.worker.requirements import InstallError
from dagdispatch.worker.results import Results
from dagdispatch.worker.updates import Updates
from dagdispatch.worker.workspace import Workspace

_SIGNS: Final = (b'"outputs"', b'"inputs"')
_LONGEST_WAIT: Final = 2.0
"""For this host's clock to pass the dates of the files that an attempt gets."""
_IDLE_SECONDS: Final = 600
T = TypeVar("T")


class Monitor(Protocol):
    def meanwhile(self) -> None:
        """Call often during long work. It raises if the job is to stop."""

    def say(self, text: str) -> None:
        """Add a line to the attempt's output."""


class SlotFiles:
    """What one slot keeps from job to job."""

    def __init__(
        self, depot: Depot, setup: Setup, index: int, note: Callable[[Pins], None]
    ) -> None:
        self.depot = depot
        self.setup = setup
        self.note_pins = note
        self.channel = depot.server.client_channel()
        self.reader = Reader(depot.server, self.channel)
        self.requests = Requests(setup.relay, index)
        self.changes = Changes(depot.memory)
        self.updates = Updates()
        self.workspace: Workspace | None = None
        self.holds: Contents | None = None
        """What the folder was last made to hold."""
        self.resolved: tuple[object, Contents, Index] | None = None
        """The view that was last worked out: its key, its files, and an index of them."""
        self._index = index
        self._paths: Paths | None = None
        self._last_path = ""
        self._last_used = 0.0
        self._left: list[tuple[Workspace, list[int]]] = []
        """Folders that daemons may use, with their process ids."""

    def for_job(self, job: JobPayload, raw: bytes, monitor: Monitor) -> "JobFiles | None":
        """The job's dealings with files. None, at little cost, if it has none."""
        if job.upstream or job.has_shipment or any(sign in raw for sign in _SIGNS):
            self._last_used = time.monotonic()
            return JobFiles(self, job, raw, monitor)
        return None

    @property
    def paths(self) -> Paths:
        self._paths = self._paths or Paths(self._index, self.depot.mount_path)
        return self._paths

    def open(self) -> Workspace:
        if not (self.workspace and self.workspace.is_intact()):
            self.discard()
            self.workspace = Workspace(self.depot.folder())
        assert self.workspace
        return self.workspace

    def take_paths(self, found: Contents, monitor: Monitor) -> None:
        assert self.workspace
        self.paths.take(self.workspace.root, found.mentions, monitor.meanwhile, monitor.say)

    def rest(self) -> None:
        """Give back the paths that the slot holds, so that another slot can take them."""
        if self._paths:
            self._paths.give_back()

    def moved(self, path: str) -> bool:
        """Note the path of this attempt. Tell whether the last one ran at another."""
        last, self._last_path = self._last_path, path
        return last not in ("", path)

    def tidy(self) -> None:
        """While the slot is idle: remove the folders that daemons have left, and its own if long
        unused."""
        for left in [each for each in self._left if not any(map(psutil.pid_exists, each[1]))]:
            left[0].remove()
            self._left.remove(left)
        if time.monotonic() > self._last_used + _IDLE_SECONDS:
            self.discard()
            self.resolved = None

    def leave_to_daemons(self) -> None:
        """If the last attempt started daemons, leave them its folder. The next gets a new one."""
        if self.workspace and (daemons := self.workspace.daemons()):
            self.workspace.stop_watching()
            self._left.append((self.workspace, daemons))
            self.workspace = self.holds = None

    def discard(self) -> None:
        self.rest()
        if self.workspace:
            self.workspace.remove()
        self.workspace = self.holds = None


class JobFiles:
    """For each run of attempts that see the same files: `begin`, `payload` and then `end`."""

    def __init__(self, slot: SlotFiles, job: JobPayload, raw: bytes, monitor: Monitor) -> None:
        self._slot = slot
        self._job = job
        self._monitor = monitor
        self.variables = slot.setup.variables
        self.digests, self.shortcuts = slot.depot.digests, slot.depot.shortcuts
        self.updates = slot.updates
        self.meanwhile = monitor.meanwhile
        self.last_changes: dict[str, Entry] = {}
        self.last_paths: Sequence[str] = ()
        """What the attempt that last ended changed, and the paths at which it saw its folder."""
        self.last_opened: set[str] | None = set()
        """The files that it opened, if it is cached, shipped and lists its inputs. None if the
        kernel lost count, so it may have opened any."""
        self._notes_openings = False
        self.running = RunningJob(
            job, raw, slot.setup, slot.reader, slot.requests, _no_timing, monitor.meanwhile
        )
        self._shipment = self.running.context.shipment
        self._has_patterns = any(sign in raw for sign in _SIGNS)
        self._view = ""
        self._cwd = self._local_cwd = WORK
        self._inputs: Sequence[str] | None = None
        self._outputs: Sequence[str] | None = None
        self._required: Sequence[str] = ()
        self._found = Contents({})
        self._began = 0
        self._packages: str | None = None

    def begin(self, attempts: Sequence[Attempt]) -> int:
        """Prepare the files of the first attempt. Tell how many of them can run on those files."""
        first, views = attempts[0], self._job.views
        task, self._view = decode_task(first.row), views.get(first.task, "")
        self._read_patterns(task)
        self._notes_openings = CAN_TELL and task.cache is not None and lists_inputs(task)
        if self._shipment.requirements:
            self._install()
        alone = self._names_files(first)
        if self._shipment.snapshot:
            self._prepare()
            alone |= self._tell_what_is_left_out() or not self._slot.open().watch.works
        count = 1
        while not alone and count < len(attempts):
            if views.get(attempts[count].task, "") != self._view or self._names_files(
                attempts[count]
            ):
                break
            count += 1
        return count

    def payload(self, attempts: list[Attempt]) -> bytes:
        """The job for a process. Make it anew for each: a retired one may have left files."""
        slot, shipment, site, revision = self._slot, self._shipment, None, 0
        if shipment.snapshot:
            if not slot.paths.held or not (slot.workspace and slot.workspace.watch.is_quiet()):
                self._prepare()
                self._take_paths()
            assert slot.workspace
            if self._notes_openings:
                root = slot.workspace.root if slot.paths.mounted else slot.paths.held[0]
                folders = (p for p, each in self._found.entries.items() if each.kind == FOLDER)
                slot.workspace.openings.begin(root, folders)
            where = slot.paths.held, slot.workspace.root, bool(slot.paths.mounted)
            site = Site(*where, shipment.snapshot, shipment.import_path, self._packages)
            revision, self._began = slot.workspace.revision, time.time_ns()
        elif self._packages:
            site = Site(packages=self._packages)
        raw = encode(replace(self._job, attempts=attempts, site=site, revision=revision))
        return Results(slot.requests, self._job.run, site).localized(raw)

    def rest(self) -> None:
        self._slot.rest()

    def end(self, outcome: Outcome) -> Outcome:
        """Check the outputs of the last attempt that ran, and store its changes.

        A write ends a batch, so no earlier attempt has any.
        """
        slot, detail = self._slot, outcome.detail or Detail()
        paths = self.last_paths = slot.paths.held if self._shipment.snapshot else ()
        slot.rest()
        watched = self._notes_openings and paths and slot.workspace
        self.last_opened = watched.openings.since() if watched else set()
        if paths and self._inputs and outcome.ending == SUCCESS:  # `--resume` compares these files.
            sources = Sources("", self._cwd, self._inputs, self._outputs or (), (), {})
            detail = detail._replace(sources=sources.text)
        if outcome.ending == SUCCESS and (lacking := self._lacking()):
            outcome = outcome._replace(ending=FAILED)
            detail = lacks_outputs(lacking)._replace(usage=detail.usage)
        workspace = slot.workspace
        if paths and workspace and not (outcome.ending == SUCCESS and workspace.watch.is_quiet()):
            row = next(each.row for each in self._job.attempts if each.task == outcome.task)
            try:
                detail = detail._replace(changes=self._collect(decode_task(row), workspace, paths))
            finally:
                slot.leave_to_daemons()
        return outcome._replace(detail=detail if detail != Detail() else None)

    def _names_files(self, attempt: Attempt) -> bool:
        signs = _SIGNS if self._has_patterns else ()
        return attempt.task in self._job.upstream or any(s in bytes(attempt.row) for s in signs)

    def folder_of(self, task: Task | None) -> str:
        """The folder in which a task of an unshipped run works. With no task, the worker's own."""
        return normpath(join(self._slot.setup.import_path[-1], (task and task.cwd) or "."))

    def cwd_of(self, task: Task) -> str:
        """The task's folder within a view. In a shipped run, one outside the view is refused."""
        cwd = folder_in_view(task)
        if self._shipment.snapshot and not f"{cwd}/".startswith(f"{WORK}/"):
            raise TaskError(f"its cwd {quoted(task.cwd)} is outside the folder that was sent")
        return cwd

    def index_for(self, task: Task) -> Index:
        """The files that the task would find. None is fetched."""
        self._read_patterns(task)
        return self._resolve(self._job.views.get(task.id, ""), self._inputs)[1]

    def as_changes(self, task: Task, entries: Mapping[str, Entry]) -> Tree:
        """What an earlier attempt changed, as if this one had just done so."""
        self._read_patterns(task)
        found = self._resolve(self._job.views.get(task.id, ""), self._inputs)[0]
        dated = {
            path: entry._replace(replaces=found.replaced(path, entry, self._slot.changes))
            for path, entry in dated_now(entries, found.time).items()
        }
        return Tree(dated, max(entry.time for entry in dated.values()))

    def keep(self, writer: Writer) -> None:
        """Make the run the owner of the blobs that `writer` has stored."""
        self._slot.note_pins(writer.keep(self._slot.depot.server.keys.run(self._job.run).meta))

    def storage_for_the_cache(self) -> Storage:
        """A task can do without the cache, so it does not wait long for storage."""
        depot = self._slot.depot
        beats = 0 if depot.link.no_storage else BRIEF_BEATS
        return depot.storage(
            self._slot.channel, WorkersPatience(depot, self.meanwhile, beats=beats)
        )

    def _read_patterns(self, task: Task) -> None:
        self._cwd, self._local_cwd = self.cwd_of(task), self.folder_of(task)
        self._inputs, self._outputs, self._required = None, None, []
        if task.inputs is not None or task.outputs is not None or task.cache:
            lookup = self.running.lookup(task, self.variables)
            self._inputs, self._outputs = (
                None if each is None else expand_patterns(each, lookup)
                for each in (task.inputs, task.outputs)
            )
            self._required = expand_patterns(task.all_outputs, lookup)

    def _lacking(self) -> list[str]:
        """The output patterns that match no file."""
        if not self._required:
            return []
        if self._shipment.snapshot and self._slot.workspace:
            patterns, workspace = patterns_in_view(self._required, self._cwd), self._slot.workspace
            if lacking := patterns.lacking(workspace.root):
                # A link may lead to the attempt's path, which this process does not see.
                found = workspace.paths_and_links()
                return [
                    w
                    for w in lacking
                    if not through_links(patterns_in_view([w], self._cwd), *found)
                ]
            return []
        return Patterns(self._required).lacking(self._local_cwd)

    def _storage(self, *, hands_back: bool) -> Storage:
        depot, monitor = self._slot.depot, self._monitor
        patience = WorkersPatience(depot, monitor.meanwhile, monitor.say, hands_back=hands_back)
        return depot.storage(self._slot.channel, patience)

    def _install(self) -> None:
        environments, shipment = self._slot.depot.environments, self._shipment
        try:
            while not (path := environments.find(shipment)):
                self._slot.depot.folder()
                folder = self._slot.setup.import_path[-1]
                if shipment.builds and shipment.snapshot:
                    self._slot.discard()  # uv would reuse what it has built at the same path.
                    self._hold("", None)
                    folder = self._slot.open().place(WORK)
                environments.install(shipment, folder, self._monitor.meanwhile, self._built)
        except InstallError as error:
            self._monitor.say(error.output)
            raise
        except OSError as error:
            raise NotStartedError(f"its requirements could not be installed: {error}") from None
        self._packages = str(path)

    def _built(self) -> list[str]:
        """The files that an installation has made in the snapshot's folder."""
        changed = self._slot.open().scan()[0]
        self._slot.holds = None
        return [shown(path) for path, found in changed.items() if kind_of(found.st_mode) == FILE]

    def _prepare(self) -> None:
        self._hold(self._view, self._inputs)

    def _persist(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except (DamageError, MissingBlobError):
            # A server that has restarted may be yet to take over what this view rests on.
            self.running.ask(lambda: None)
            return call()

    def _resolve(self, view: str, inputs: Sequence[str] | None) -> tuple[Contents, Index]:
        slot, handle = self._slot, self._shipment.snapshot or ""
        key = handle, view, inputs, inputs is not None and self._cwd
        if not (slot.resolved and slot.resolved[0] == key):
            storage, slot.resolved = self._storage(hands_back=True), None
            (snapshot,) = self._persist(lambda: slot.depot.memory.trees(storage, [handle]))
            self._persist(lambda: slot.changes.move_to(storage, self._job.run, view))
            wanted = (
                None
                if inputs is None
                else fetched_with(patterns_in_view(inputs, self._cwd), self._cwd)
            )
            found = contents(snapshot, slot.changes, wanted)
            slot.resolved = key, found, Index(found.entries)
        if slot.resolved[1].conflicts and not self._job.cleans_up:
            raise _conflict(slot.resolved[1])
        return slot.resolved[1:]

    def _hold(self, view: str, inputs: Sequence[str] | None) -> None:
        slot = self._slot
        slot.rest()
        try:
            workspace = slot.open()
            found = self._found = self._resolve(view, inputs)[0]
            if workspace.run != self._job.run:
                workspace.run = self._job.run
                workspace.forget_stray_bytecode()
            if slot.holds is found and workspace.watch.is_quiet():
                return
            slot.holds = None
            self._persist(self._fill)
        except OSError as error:
            slot.discard()
            raise NotStartedError(f"its files could not be prepared: {error}") from None
        slot.holds = found
        if 0 < (ahead := (found.time - time.time_ns()) / 1e9 + 0.005) < _LONGEST_WAIT:
            time.sleep(ahead)

    def _fill(self) -> None:
        try:
            self._slot.open().hold(self._storage(hands_back=True), self._found.entries)
        except BaseException:
            self._slot.discard()
            raise

    def _take_paths(self) -> None:
        slot = self._slot
        try:
            if len(self._found.mentions) > 1:
                check_agreement(self._found.entries, slot.open().place)
            slot.take_paths(self._found, self._monitor)
            if slot.moved(slot.paths.held[0]):
                slot.rest()
                slot.open().forget_all_bytecode()
                slot.open().watch.take()
                slot.take_paths(self._found, self._monitor)
        except OSError as error:
            raise NotStartedError(f"its folder could not be given its path: {error}") from None

    def _tell_what_is_left_out(self) -> bool:
        if left_out := self._found.caches | self._found.conflicts:
            self._monitor.say(f"left out, since tasks wrote different things: {told(left_out, 20)}")
        return bool(left_out)

    def _collect(self, task: Task, workspace: Workspace, paths: Sequence[str]) -> str | None:
        slot, found = self._slot, self._found
        slot.holds = None
        try:
            if not workspace.is_intact():
                raise TaskError("it removed or replaced the folder that it ran in")
            outputs = None if self._outputs is None else patterns_in_view(self._outputs, self._cwd)
            run_dir = instance_path(RUN_DIR, task.scope.get("instances", ()))
            kept = changes.select(*workspace.scan(), found, outputs, run_dir, workspace.place)
            if kept.secrets:
                names = some_quoted(map(shown, kept.secrets))
                self._monitor.say(f"not carried, as secrets that `outputs` does not name: {names}")
            while kept.written or kept.deleted:
                with suppress(PinsLostError):
                    return self._store(workspace, kept, paths)
        except OSError as error:
            slot.discard()
            where = shown(os.path.relpath(error.filename, workspace.root)) if error.filename else ""
            raise TaskError(f"its files could not be kept: {error.strerror} {where}") from None
        return None

    def _store(self, workspace: Workspace, kept: changes.Kept, paths: Sequence[str]) -> str | None:
        slot, found = self._slot, self._found
        with Writer(self._storage(hands_back=False)) as writer:
            entries = changes.store(writer, kept, workspace.place, paths, found)
            tree = changes.as_tree(entries, kept, found, slot.changes, self._began)
            handle = store_tree(writer, tree) if tree.entries else None
            self.keep(writer)
        workspace.has |= entries
        self.last_changes = tree.entries
        return handle


def _no_timing(*, on: bool) -> None:
    """No attempt is running, so there is no time to excuse."""


def _conflict(found: Contents) -> TaskError:
    first = shown(next(iter(found.conflicts)))
    return TaskError(
        f"it was not started, since tasks that did not see each other's files conflict at "
        f"{told(found.conflicts)}. Make one depend on the other, give them a mutex, add the path "
        f"to the later one's `inputs` if it has any, or leave it out with outputs: "
        f"[{quoted(f'!{first}')}]. Then use submit --resume"
    )
