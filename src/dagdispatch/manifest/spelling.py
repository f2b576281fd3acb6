"""Which of our keys a written key is, or was meant to be."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache

from dagdispatch.manifest.keys import TASK_KEYS, TOP_KEYS, Key

# Keys that steer execution in other tools. Keeping one as an attribute would run the graph in a
# way that its author did not mean. Each pattern matches a whole folded key.
_FOREIGN_TASK_KEYS = {
    "depend(s|ent)?on.*|dependency|after|runafter|requires?|upstreams?|parents|prerequisites"
    "|prereqs|waitfor|blockedby|predecessors": "dependsOn",
    "before|downstreams?|blocks|successors": "dependsOn, on the later task",
    "if|unless|condition|onlyif|runif|skipif|skip|enabled|disabled": "when",
    "preconditions?|only|except|rules": "when",
    "(before|after)script": "run",
    "on(failure|success|error|exit)(callback)?": "a task that depends on this one, with a trigger",
    "sla": "timeout",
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
            fold(name): field for field, key in keys.items() for name in (key.name, *key.aliases)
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
        return self.keys[self._fields[close]].name if close else None


TASK = Vocabulary(TASK_KEYS, _FOREIGN_TASK_KEYS)
TOP = Vocabulary(TOP_KEYS, _FOREIGN_TOP_KEYS)
