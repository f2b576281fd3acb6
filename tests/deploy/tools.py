"""The outside programs that check the deployment files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def lacking(what):
    """Skip the test, except in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


def tool(name):
    return shutil.which(name, path=PATH) or lacking(f"{name} is missing: run .ci/install-tools")


def output(program, *words, **options):
    """The standard output of a command that must succeed."""
    command = [tool(program), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout
