"""From a graph file to a draft."""

import os
import sys
from contextlib import nullcontext

from dagdispatch.manifest.document import parse
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.fields import FieldReader
from dagdispatch.manifest.limits import MAX_FILE_BYTES
from dagdispatch.manifest.nodes import line_of
from dagdispatch.manifest.report import ProblemReport, listed
from dagdispatch.manifest.spelling import TOP
from dagdispatch.manifest.tasks import read_tasks

_SHAPE = "A graph file has `tasks:`, and under it one `- id: NAME` for each task."


def read_file(draft: Draft, path: str) -> None:
    report = draft.report
    top = parse(_read_bytes(path, report), report)
    if top is None:
        return
    if isinstance(top, list):
        draft.top = {"tasks": top}
    elif isinstance(top, dict):
        faults = len(report.problems)
        draft.top_source = top
        draft.top = FieldReader(TOP, report, "").read(top)
        if "tasks" not in draft.top and "attrs" in draft.top and faults == len(report.problems):
            message = f"the file has no tasks, but has {listed(draft.top['attrs'])}"
            report.add("unknown_key", message, _SHAPE, line_of(top))
    else:
        raise report.fatal("syntax", "the file holds only text", _SHAPE, 1)
    read_tasks(draft)


def _read_bytes(path: str, report: ProblemReport) -> bytes:
    chunks, size = [], 0
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            stated = 0 if path == "-" else os.fstat(file.fileno()).st_size
            while max(size, stated) <= MAX_FILE_BYTES and (chunk := file.read(2**20)):
                chunks.append(chunk)
                size += len(chunk)
    except (OSError, ValueError) as error:
        message = f"the file cannot be read: {getattr(error, 'strerror', None) or error}"
        raise report.fatal("unreadable", message, "Check the path.") from None
    if max(size, stated) > MAX_FILE_BYTES:
        message = f"the file is larger than {MAX_FILE_BYTES >> 20} MiB"
        raise report.fatal("limit", message, "Use matrix or forEach for tasks that repeat.")
    return b"".join(chunks)
