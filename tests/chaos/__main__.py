"""`python -m tests.chaos --faults N --seed S`. It exits 1, and keeps its folder, on a violation.

The seed settles the graphs and the faults, though not how processes interleave. To test a copy of
the tree, run it from there with PYTHONPATH=src.
"""

import argparse
import io
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from tests.chaos.plants import PLANTS
from tests.chaos.run import chaos
from tests.chaos.world import FAULTS, RESTARTS


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--heartbeat", type=float, default=0.15, help="raise it on a busy machine")
    parser.add_argument("--plant", choices=PLANTS, help="plant a bug, which the judge should find")
    parser.add_argument("--only", choices=[fault.__name__ for fault in FAULTS | RESTARTS])
    parser.add_argument("--storage", choices=["folder", "redis"], default="folder")
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()

    def progress(verdict):
        print(
            f"{time.monotonic() - began:4.0f} s: {verdict.faults.total()} faults, {verdict.runs} "
            f"runs, {verdict.attempts} attempts, {len(verdict.violations)} violations",
            file=sys.stderr,
        )

    with redirect_stdout(io.StringIO()):  # The fleet prints every log as it closes.
        verdict = chaos(
            folder,
            options.faults,
            options.seed,
            options.heartbeat,
            options.plant,
            progress,
            options.only,
            options.storage,
        )
    print(", ".join(f"{count} {name}" for name, count in verdict.faults.most_common()))
    if verdict.violations:
        print(*verdict.violations[:40], f"Marks, logs and data are in {folder}", sep="\n")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    print("No violation.")
    return 0


sys.exit(main())
