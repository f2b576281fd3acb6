"""One chaos run: rounds of faults, each followed by a calm in which every run must end."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import dagdispatch
from dagdispatch.audit.audit import audit
from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.storage.settings import record
from tests.chaos import files
from tests.chaos.judge import judge
from tests.chaos.plants import plant
from tests.chaos.traffic import Traffic
from tests.chaos.world import FAULTS, RESTARTS, World
from tests.support.fleet import ROOT, Fleet

ROUND = 50
"""Faults between two calms. A later fault could free a stuck run, and so hide it."""
STUCK_SECONDS = 60
MOST_GAP_BEATS = 3
PATIENT = 0.3
"""The share of faults that wait for tasks to be moving, lest all fall on a stalled system."""


@dataclass
class Verdict:
    faults: Counter = field(default_factory=Counter)
    runs: int = 0
    attempts: int = 0
    violations: list = field(default_factory=list)


def chaos(
    folder,
    faults,
    seed,
    heartbeat,
    planted=None,
    progress=lambda verdict: None,
    only=None,
    storage="folder",
):
    """It stops after the first round that has a violation."""
    # A rewrite of the append-only file would leave `forget_writes` no tail to cut.
    fleet = Fleet(folder, "--auto-aof-rewrite-percentage", "0")
    sources = Path(dagdispatch.__file__).parents[1]
    if planted:
        sources = plant(planted, sources, folder / "planted")
    fleet.quick_clocks(heartbeat)
    fleet.env |= {"PYTHONPATH": f"{sources}{os.pathsep}{ROOT}", "TMPDIR": str(folder)}
    if storage == "folder":  # Recorded here, so that no dispatcher makes it anew while it is cut.
        record(fleet.client.session.storage, str(folder / "storage"), None)
    clocks, verdict = Clocks(heartbeat), Verdict()
    traffic = Traffic(fleet, Random(seed), clocks)
    world = World(fleet, Random(seed), clocks, traffic)
    try:
        while not verdict.violations and (left := faults - verdict.faults.total()):
            traffic.begin_round(size := min(left, ROUND))
            for number in range(size):
                # Recovery frees any job that is stuck, so the last faults leave the server up.
                among = FAULTS | RESTARTS if number < 0.7 * size else FAULTS
                among = {getattr(World, only): 1} if only else among
                verdict.faults[_one_fault(world, traffic, among)] += 1
            _judge(verdict, world, traffic, _calm(world, traffic))
            progress(verdict)
        if faults >= ROUND and not verdict.violations:
            verdict.violations += files.leftovers(fleet.client, clocks)
    finally:
        traffic.close()
        world.close()
        fleet.close()
    return verdict


def _one_fault(world, traffic, among):
    traffic.top_up()
    until = time.monotonic() + world.random.uniform(0, MOST_GAP_BEATS) * world.clocks.heartbeat
    while time.monotonic() < until:
        _tend(world, traffic)
    if world.random.random() < PATIENT:
        marks, until = world.fleet.marks.path, until + 2 * world.clocks.lease
        size = marks.stat().st_size
        while marks.stat().st_size == size and time.monotonic() < until:
            _tend(world, traffic)
    (fault,) = world.random.choices(list(among), list(among.values()))
    with world.fleet.marks.path.open("a") as marks:
        marks.write(f"fault {fault.__name__} {time.time():.3f}\n")
    fault(world)
    try:
        world.fleet.client.session.channel.now()
    except ServerError:  # The fault has cost the judge its connection too.
        world.fleet.client.session.channel.now()
    return fault.__name__


def _tend(world, traffic):
    world.tend()
    traffic.tend()
    time.sleep(0.03)


def _calm(world, traffic):
    world.tend(heal=True)
    traffic.end_round()
    give_up = time.monotonic() + STUCK_SECONDS
    while (traffic.open or traffic.unpublished) and time.monotonic() < give_up:
        _tend(world, traffic)
    stuck = [f"stuck run: {run.id} {run.status().counts}" for run in traffic.open]
    return stuck + [f"stuck backfill: {traffic.unpublished} runs short"] * bool(traffic.unpublished)


def _judge(verdict, world, traffic, stuck):
    fleet = world.fleet
    traffic.judge_files()
    marks = fleet.marks.all()
    fresh = len(traffic.succeeded) - verdict.runs + len(traffic.open)
    verdict.runs = len(traffic.succeeded)
    verdict.attempts = sum(word == "start" for word, _ in marks)
    verdict.violations = [
        *judge(marks, traffic.needs, traffic.succeeded),
        *stuck,
        *traffic.complaints,
        *world.complaints,
        *(
            f"traceback: see {process.log}"
            for process in fleet.processes
            if process.args[2] == "dagdispatch" and "Traceback" in process.log.read_text()
        ),
        *(f"audit: {text}" for text in audit(fleet.client.session.server, finished=fresh)),
    ]
