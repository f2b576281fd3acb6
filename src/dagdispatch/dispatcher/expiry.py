"""Deletes finished runs when their retention ends, and uploads that were cut off."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term


def delete_due(term: Term) -> None:
    for run, delete in term.store.expiries(term.fleet.now):
        # One that is loaded is about to be retried.
        if run not in term.engine.runs:
            term.calls.append(delete)
