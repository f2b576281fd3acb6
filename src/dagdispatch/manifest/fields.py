"""One mapping of a file (a task, `defaults`, the top) as checked fields, however keys are spelt."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from dagdispatch.manifest import actions, values
from dagdispatch.manifest.kinds import KINDS, TASK_KEYS, TOP_KEYS
from dagdispatch.manifest.nodes import Bare, line_of
from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.manifest.values import BadValueError, Convert
from dagdispatch.model.task import Key, spelling
from dagdispatch.phrases import quoted

# Keys that steer execution in other tools. Keeping one as an attribute would run the graph in a
# way that its author did not mean. Each pattern matches a whole folded key.
_FOREIGN_TASK_KEYS = {
    "depend(s|ent)?on(?!past).*|dependency|after|runafter|requires?|upstreams?|parents|prerequisites"
    "|prereqs|waitfor|blockedby|predecessors": "dependsOn",
    "before|downstreams?|blocks|successors": "dependsOn, on the later task",
    "if|unless|condition|onlyif|runif|skipif|skip|enabled|disabled": "when",
    "preconditions?|only|except|rules": "when",
    "(before|after)script": "run",
    "on(failure|success|error|exit)(callback)?": "a task that depends on this one, with a trigger",
    "sla|deadline": "timeout, or deadline at the top of the file",
    "dependsonpast|waitfordownstream": "inOrder",
    "pokeinterval|pollinterval": "poll",
    "maxparallel|caps|budgets|rates|webhook|sorter|filters": "that key, at the top of the file",
    "pool|poolslots|semaphore": "category, with a cap",
    "locks?|mutexes|concurrency|concurrencygroup|resourcegroup|exclusive|synchronization": "mutex",
    "timeout.+|(execution|task)timeout|timelimit|activedeadlineseconds": "timeout",
    "retry|maxretries|retrycount|retrystrategy|maxattempts": "retries",
    "retrydelay.+|(retry)?backoff": "retryDelay",
    "continueonerror|ignoreerrors?|softfail": "allowFailure",
    "environment|envs|envvars|variables": "env",
    "workingdir(ectory)?|workdir|dir|chdir": "cwd",
    "runson": "queue",
    "cpus?|gpus?|mem(ory)?|num(cpus|gpus)": "requests",
    "strategy": "matrix",
    "withitems|withparam|loop": "forEach",
    "priorityweight": "weight",
    "commands|cmds": "run",
    "arguments|kwargs|opargs|opkwargs": "args",
    "parameters": "params",
    "categories": "category",
}
_FOREIGN_TOP_KEYS = {
    "jobs|steps|stages|nodes": "tasks",
    "concurrency|parallelism|parallel|maxactivetasks|maxconcurrency|maxworkers": "maxParallel",
    "pools": "caps",
    "sla": "deadline",
    "webhooks": "webhook",
    "resources": "budgets",
    "ratelimits?": "rates",
    "parameters": "params",
    "defaultargs|env|timeout|retries|mutex|queue|cwd|shell": "defaults, with task keys under it",
}


_DESCRIPTIVE = (
    *("name", "description", "summary", "doc", "docs", "comment", "note", "notes"),
    *("owner", "author", "team", "tags", "labels", "url", "version", "$schema"),
)


def only_describes(key: str) -> bool:
    """Whether nobody would expect this key, which is not ours, to act."""
    return key.lower().startswith("x-") or fold(key) in _DESCRIPTIVE


def fold(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def near_miss(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is a slip of the fingers away from."""
    folded = fold(word)
    scores = {
        choice: SequenceMatcher(None, folded, target).ratio() + (sorted(folded) == sorted(target))
        for choice, target in ((choice, fold(choice)) for choice in choices)
        if folded[:1] == target[:1] and abs(len(folded) - len(target)) <= 1 + len(target) // 10
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] >= 0.8 else None


class Vocabulary:
    """The keys of one level of the file."""

    def __init__(self, keys: Mapping[str, Key], foreign: Mapping[str, str]) -> None:
        self.keys = keys
        self._foreign = foreign
        self._fields = {
            fold(name): field for field, key in keys.items() for name in (field, *key.aliases)
        }
        self.field = lru_cache(maxsize=1024)(self._field)
        self.meant = lru_cache(maxsize=1024)(self._meant)

    def _field(self, written: str) -> str | None:
        return self._fields.get(fold(written))

    def _meant(self, written: str) -> str | None:
        """What to write instead of a key that is not ours, if it is no mere attribute."""
        folded = fold(written)
        for pattern, ours in self._foreign.items():
            if re.fullmatch(pattern, folded):
                return ours
        # `dependsOn:a` and `retries=2` are read as one key with no value.
        close = near_miss(re.split("[:=]", folded)[0], self._fields)
        return spelling(self._fields[close]) if close else None


TASK = Vocabulary(TASK_KEYS, _FOREIGN_TASK_KEYS)
TOP = Vocabulary(TOP_KEYS, _FOREIGN_TOP_KEYS)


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
            self._known[key] = field, actions.script if lines else KINDS[kind].read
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
