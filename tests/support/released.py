"""The source of the released version, from the project's history."""

import subprocess
from pathlib import Path

RELEASED = "87c3ba7"


def unpack_released(folder):
    """Make `folder/src`. Raises CalledProcessError in a copy that lacks the history."""
    archive = subprocess.check_output(
        ["git", "archive", RELEASED, "src"], cwd=Path(__file__).parents[2]
    )
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
