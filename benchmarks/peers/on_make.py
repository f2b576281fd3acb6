"""GNU make: one process a task, started with no shell. Its start and parsing are on the clock."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.shapes import build, sinks, verify
from benchmarks.timing import Case, seconds


def make(case: Case, slots: int) -> float:
    shape = build(case.shape, case.n)
    recipe = f"sleep {case.sleep_ms / 1000}" if case.sleep_ms else "true"
    lines = [f".PHONY: all {' '.join(shape)}", f"all: {' '.join(sinks(shape))}"]
    lines += [
        f"{name}: {' '.join(parents)}\n\t$(info $@){recipe}" for name, parents in shape.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Makefile").write_text("\n".join(lines) + "\n")
        with Path(folder, "log").open("w") as log:
            command = ["make", "-rs", f"-j{slots}"]
            taken = seconds(lambda: subprocess.run(command, cwd=folder, stdout=log, check=True))
        verify(shape, Path(folder, "log"))
        return taken
