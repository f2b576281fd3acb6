"""The folders in which a task is replayed. None of them is the run's own."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json
from msgspec.structs import replace

from dagdispatch.debugging.code import bring_up_to_date, find_project
from dagdispatch.debugging.job import ReplayedJob, Scene
from dagdispatch.local.launching import Place
from dagdispatch.local.session import LocalSession
from dagdispatch.model.records import Notes
from dagdispatch.model.references import expand_patterns
from dagdispatch.queries.results import require_bytes
from dagdispatch.session import Session
from dagdispatch.state.messages import Site
from dagdispatch.storage.trees import WORK
from dagdispatch.storage.views import Changes, Memory, Wanted, contents, fetched_with, told
from dagdispatch.worker.folders import usual_root
from dagdispatch.worker.paths import Paths, folder_in_view, path_for_mounts, patterns_in_view
from dagdispatch.worker.requirements import Environments
from dagdispatch.worker.workspace import Workspace

Say = Callable[[str], Any]


def in_place(
    session: Session, scene: Scene, project: str | None, graph_file: str | None, say: Say
) -> Scene:
    """Set the scene for a run that was not shipped. With no `project`, it looks for the folder."""
    script_folder = None
    if isinstance(session, LocalSession):
        runs = str(session.server.home.runs)
        with suppress(OSError, DecodeError):
            place = json.decode((session.server.home.pools / scene.run).read_bytes(), type=Place)
            if not project and os.path.isdir(place.directory):
                project, script_folder = place.directory, place.script_folder
    else:
        runs = os.path.abspath(os.environ.get("DAGDISPATCH_SHARED_DIR") or usual_root())
    project = project or find_project(graph_file, None) or os.getcwd()
    folders = map(os.path.abspath, filter(None, (script_folder, *sys.path)))
    scene = scene._replace(own_path=(project, *folders))
    own, copy = f"{runs}/{scene.run}", f"{scene.scratch}/run"
    if os.path.isdir(own):
        _copy_folder(own, copy)
        told = "a copy of the run's"
    else:
        os.mkdir(copy)
        told = f"empty, since there is no {own}" if session.server.shared else "empty"
    say(f"It works in {project}, since the run was not shipped. Its run folder is {told}.")
    return _with_packages(scene._replace(run_dir=(own, copy)), project, say)


def _copy_folder(own: str, copy: str) -> None:
    """Pipes and sockets are left out, and no link leads back into `own`."""

    def special(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [p.name for p in paths if not (p.is_symlink() or p.is_file() or p.is_dir())]

    shutil.copytree(own, copy, symlinks=True, ignore=special)
    for link in [*filter(Path.is_symlink, Path(copy).rglob("*"))]:
        if (target := link.readlink()).is_relative_to(own):
            link.unlink()
            link.symlink_to(copy / target.relative_to(own))


def as_shipped(
    session: Session,
    scene: Scene,
    notes: Notes,
    project: str | None,
    graph_file: str | None,
    undo: ExitStack,
    say: Say,
) -> Scene:
    """Set the scene in a folder with the files that the attempt saw, and today's code.

    With no `project`, it looks for the folder that has that code.
    """
    require_bytes(session, scene.run)
    storage, memory, shipment = session.storage, Memory(), scene.context.shipment
    (snapshot,) = memory.trees(storage, [shipment.snapshot or ""])
    view, changes = notes.view, Changes(memory)
    if notes.changes:  # That view ends in its own changes.
        view = memory.layers(storage, scene.run, [view])[view].seen
    changes.move_to(storage, scene.run, view)
    found = contents(snapshot, changes, _wanted(session, scene))
    if found.conflicts:
        say(f"Left out, since tasks wrote different things: {told(found.conflicts)}.")
    workspace = Workspace(scene.scratch)
    undo.callback(workspace.watch.close)
    workspace.hold(storage, found.entries)
    say("It works in a temporary folder, with the files that it had.")

    def written() -> set[str]:
        records = session.runs.all_records(scene.run).values()
        trees = memory.trees(storage, [*filter(None, (each.notes.changes for each in records))])
        return {path for tree in trees for path in tree.entries}

    if project := project or find_project(graph_file, snapshot.entries):
        arguments = project, workspace.root, found.entries, snapshot.entries, written
        for line in bring_up_to_date(*arguments):
            say(line)
    else:
        say("Its code is the run's, since this is not its project's folder. Name that with --code.")
    site = Site((workspace.root,), import_path=shipment.import_path)
    scene = _with_packages(scene._replace(site=site), workspace.place(WORK), say)
    if found.mentions:  # Its files name the path at which they were made.
        paths = Paths(0, path_for_mounts(scene.scratch))
        paths.take(workspace.root, found.mentions, lambda: None, say)
        undo.callback(paths.give_back)
        where = {"paths": paths.held, "folder": workspace.root, "mounted": bool(paths.mounted)}
        scene = scene._replace(site=replace(scene.site, **where))
    return scene


def _wanted(session: Session, scene: Scene) -> Wanted | None:
    task = scene.task
    if task.inputs is None:
        return None
    cwd = folder_in_view(task)
    written = expand_patterns(
        task.inputs, ReplayedJob(session, scene).lookup(task, scene.variables)
    )
    return fetched_with(patterns_in_view(written, cwd), cwd)


def _with_packages(scene: Scene, folder: str, say: Say) -> Scene:
    """Install the run's requirements, apart from any worker's: they may use today's code."""
    shipment = scene.context.shipment
    if not shipment.requirements:
        return scene
    say("Installing its requirements.")
    environments = Environments(Path(scene.scratch, "packages"), scene.variables)
    environments.install(shipment, folder, lambda: None, list)
    return scene._replace(site=replace(scene.site, packages=str(environments.find(shipment))))
