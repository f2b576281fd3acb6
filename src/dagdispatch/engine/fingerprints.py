"""Fingerprints: what a task produced, with all that it rests on. Only cached tasks read them.

One has two halves: what the task made and its dependencies' fingerprints, and then its result. An
item of a `forEach` rests only on the first half of the task that gave the items.
"""

from functools import lru_cache
from hashlib import sha256

from dagdispatch.engine.nodes import Node, Upstream
from dagdispatch.model.records import Notes, Record


def _digest(*values: object) -> str:
    return sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:24]


# Thousands of tasks have the same dependencies, or none.
_digest_again = lru_cache(256)(_digest)


def _sum_for(node: Node, unique: object) -> tuple[object, ...]:
    """The sum of its dependencies' fingerprints, with `unique` added if one has none.

    Such a dependency was run by an earlier version, and could have made anything.
    """
    count, total = (node.upstream.count, node.upstream.total) if node.upstream else (0, 0)
    return total, count == node.dependencies - node.unfinished or str(unique)


def for_attempt(node: Node, fence: int) -> str:
    """A digest of the fingerprints of its dependencies, and of those of the groups that it is
    in."""
    return _digest_again(*[_sum_for(each, fence) for each in node.lineage()])


def finished(node: Node, record: Record, result: str | None) -> Notes:
    """The notes of a task that has ended, with its whole fingerprint.

    `record.notes.fingerprint` is what a worker says that the attempt made, if one ran it.
    """
    notes, made = record.notes, record.notes.fingerprint
    worked = node.policy.acts and not (node.policy.task.external or node.policy.expands)
    if notes.how == "marked" or record.queued is None:
        made = None
    if made is None and worked and (record.queued is not None or notes.how == "marked"):
        made = str(record.ended)
    items = node.upstream.items if node.upstream else 0
    members = node.members.fingerprint if node.members else None
    first = _digest(record.state, made, _sum_for(node, record.ended), items, members)
    return notes._replace(fingerprint=f"{first}.{_digest(result) if notes.has_result else ''}")


def pass_on(node: Node) -> None:
    """Add a finished task's fingerprint to the sums of its consumers and its group."""
    if not ((owner := node.group.owner) or node.dependents):
        return
    name = node.id.removeprefix(owner.id).removeprefix("/") if owner else node.id
    made, result = (
        int(_digest(name, half), 16) for half in (node.notes.fingerprint or "").split(".")
    )
    for consumer in node.dependents:
        upstream = consumer.upstream = consumer.upstream or Upstream()
        upstream.count += 1
        upstream.total += made
        if (source := consumer.policy.source) and source in (name, name.partition("[")[0]):
            upstream.items += result
        else:
            upstream.total += result
    node.group.fingerprint += made + result
