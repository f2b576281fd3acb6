"""Applies the files in migrations/ that a database has not had yet, each wholly or not at all."""

import sqlite3
import sys
from pathlib import Path

path = Path(sys.argv[1])
path.parent.mkdir(exist_ok=True)
database = sqlite3.connect(path)
(applied,) = database.execute("PRAGMA user_version").fetchone()
for number, file in enumerate(sorted(Path("migrations").glob("*.sql")), start=1):
    if number > applied:
        print("applying", file.name, flush=True)
        database.executescript(f"BEGIN; {file.read_text()}; PRAGMA user_version={number}; COMMIT")
