"""Ninja, which gives each command to `sh -c`. Its start and parsing are on the clock."""

import subprocess
from pathlib import Path

from benchmarks.shapes import build
from benchmarks.timing import Case, seconds


def ninja(case: Case, slots: int, folder: Path) -> float:
    """Each task is `./tool ID`."""
    shape = build(case.shape, case.n)
    lines = ["rule run", "  command = ./tool $out"]
    lines += [f"build {name}: run {' '.join(parents)}" for name, parents in shape.items()]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    command = ["ninja", "--quiet", f"-j{slots}"]
    taken = seconds(lambda: subprocess.run(command, cwd=folder, check=True))
    ran = (folder / ".ninja_log").read_text().splitlines()[1:]
    (folder / ".ninja_log").unlink()
    if len(ran) != case.n:
        raise SystemExit(f"ninja ran {len(ran)} commands of {case.n}")
    return taken
