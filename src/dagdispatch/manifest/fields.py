"""One mapping of a file (a task, `defaults`, the top) as checked fields."""

from collections.abc import Mapping
from typing import Any

from dagdispatch.graph.errors import quoted
from dagdispatch.manifest import actions, values
from dagdispatch.manifest.kinds import BadValueError, Convert, checker
from dagdispatch.manifest.nodes import Bare, line_of
from dagdispatch.manifest.report import ProblemReport
from dagdispatch.manifest.spelling import Vocabulary, fold


class FieldReader:
    """An empty or refused value becomes None. Keys that are not ours go into `attrs`."""

    def __init__(
        self, vocabulary: Vocabulary, report: ProblemReport, subject: str | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._report = report
        self._subject = subject
        self._known: dict[str, tuple[str, Convert]] = {}

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        known = self._known
        fields: dict[str, Any] = {}
        for key, value in given.items():
            if key not in known and not self._learn(key):
                self._keep_attribute(given, key, fields)
                continue
            field, convert = known[key]
            if field in fields:
                self._refuse_repeat(given, key, field)
            elif (
                value is None
                or (type(value) is str and not value)
                or (type(value) is Bare and field != "id" and values.is_nothing(value))
            ):
                fields[field] = None
            else:
                try:
                    fields[field] = convert(value)
                except BadValueError as error:
                    fields[field] = None
                    self._refuse(given, key, "invalid_value", f"{key} {error}", error.hint)
        return fields

    def _learn(self, key: str) -> bool:
        field = self._vocabulary.field(key)
        if field:
            lines = (field, fold(key)) == ("run", "script")
            kind = self._vocabulary.keys[field].kind
            self._known[key] = field, actions.script if lines else checker(kind)
        return bool(field)

    def _keep_attribute(self, given: Mapping[str, Any], key: str, fields: dict[str, Any]) -> None:
        if meant := self._vocabulary.meant(key):
            hint = f"Did you mean {meant}? To keep it as an attribute, start it with x-."
            self._refuse(given, key, "unknown_key", f"{quoted(key)} is not a key here", hint)
        elif given[key] is None and _shares_its_line(given, key):
            hint = "Inside {...} a comma ends a value: write a list as [a, b], and quote text."
            self._refuse(given, key, "unknown_key", f"{quoted(key)} has no value", hint)
        else:
            try:
                fields.setdefault("attrs", {})[str(key)] = values.label_data(given[key])
            except BadValueError as error:
                self._refuse(given, key, "invalid_value", f"{quoted(key)} {error}", error.hint)

    def _refuse_repeat(self, given: Mapping[str, Any], key: str, field: str) -> None:
        first = next(each for each in given if self._vocabulary.field(each) == field)
        message = f"{quoted(first)} and {quoted(key)} are the same key"
        self._refuse(given, key, "duplicate_key", message, "Keep one of them.")

    def _refuse(self, given: Mapping[str, Any], key: str, kind: str, text: str, hint: str) -> None:
        subject = self._subject
        if subject is None:
            ids = [given[each] for each in given if self._vocabulary.field(each) == "id"]
            subject = f"task {quoted(ids[0])}" if ids and isinstance(ids[0], str) else "a task"
        self._report.add(kind, f"{subject}: {text}" if subject else text, hint, line_of(given, key))


def _shares_its_line(given: Mapping[str, Any], key: str) -> bool:
    line = line_of(given, key)
    return line is not None and getattr(given, "lines", []).count(line - 1) > 1
