#!/usr/bin/env python3
"""Stands in for a coding agent: it writes the task's title into each file that the task touches."""

import json
import os
from pathlib import Path

task = json.loads(Path(os.environ["DAGDISPATCH_TASK"]).read_text())
for path in map(Path, task["attributes"]["touches"]):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{task['title']}\n")
    print("wrote", path)
