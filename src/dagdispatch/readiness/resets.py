"""Which tasks a `retry` or a `mark` puts back to pending, and doing so."""

from collections.abc import Iterator

from dagdispatch.errors import RefusedError
from dagdispatch.graph.errors import quoted
from dagdispatch.readiness.header import Reset
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes, Record
from dagdispatch.readiness.run import Chore, Run, pages
from dagdispatch.readiness.states import BLOCKED, CANCELLED, FAILED, PENDING


def check_reset(run: Run, reset: Reset) -> int:
    """How many tasks it reaches. Refuses if one of them is in flight."""
    affected = _affected(run, reset)
    for job in run.engine.jobs_of(run):
        for node in job.nodes():
            if node in affected or any(affected.get(owner) for owner in node.lineage()):
                raise RefusedError(
                    f"{quoted(node.id)} is {node.state}, and rests on what would be replaced. "
                    "Wait for it, or cancel the run first."
                )
    return len(affected)


def finish_reset(run: Run) -> Chore:
    """Put the tasks of `run.header.reset` back to pending. It can be cut off and begun again."""
    if reset := run.header.reset:
        affected, asked = _affected(run, reset), set(reset.redo)
        # The failures that all the others are found from go last, to be found again if need be.
        last = [node for node, replaced in affected.items() if not replaced]
        for page in pages([*filter(affected.get, affected), *reversed(last)]):
            for node in page:
                _reset_one(run, node, asked=node.id in asked, replaced=affected[node])
            yield
        run.set_header(run.header._replace(reset=None))
    yield from run.survey()


def _affected(run: Run, reset: Reset) -> dict[Node, bool]:
    """The tasks to reset, the starting points first; true if their own inputs are replaced.

    Whatever is downstream of a task that runs again is reset too, so that no result rests on a
    replaced one. The walk ends at a completed task. It ends at a marked one too, unless that is an
    approval of what is being replaced, a group, or downstream of a task that was named.
    """
    affected = dict.fromkeys(_failures(run) if reset.failures else (), False)
    named = [run.nodes[task] for task in reset.redo]
    others = [*affected, *(run.nodes[task] for task in reset.after)]
    affected.update(dict.fromkeys(named, True))
    # A run that stays stopped has been cleaned up after, and nothing else of it will run.
    cleans_up_again, cleaned = not run.header.stopping or reset.failures, set()
    seen: set[Node] = set()
    for walk in (named, others):
        for node in walk:
            if node in seen:
                continue
            seen.add(node)
            followers, group = node.dependents, node.group
            if group.owner:
                affected.setdefault(group.owner, False)
                walk.append(group.owner)
            if cleans_up_again and group not in cleaned and not node.policy.task.finally_:
                cleaned.add(group)
                followers = followers + group.finals
            for follower in followers:
                how = follower.notes.get("how")
                stands = how == "marked" and not (walk is named or follower.policy.task.external)
                if not (stands or how == "completed") or "members" in follower.notes:
                    walk.append(follower)
                    affected[follower] = True
    return affected


def _failures(run: Run) -> Iterator[Node]:
    for node in run.nodes.values():
        if node.state in (FAILED, BLOCKED, CANCELLED) and not _stays(node):
            yield node


def _stays(node: Node) -> bool:
    """A tolerated failure stays, for its consumers have used it; so does all of a marked group."""
    if node.state == FAILED and node.policy.task.allow_failure:
        return True
    owner = node.group.owner
    return owner is not None and any(
        (each.notes.get("how") == "marked" and each.state != FAILED)
        or (each.policy.task.allow_failure and node.state != CANCELLED)
        for each in owner.lineage()
    )


def _reset_one(run: Run, node: Node, *, asked: bool, replaced: bool) -> None:
    notes: Notes = {}
    attempts = node.attempts
    if node.policy.task.completed and (asked or node.state != PENDING or "redo" in node.notes):
        notes["redo"] = True
    if "members" in node.notes:
        if replaced:
            attempts = _most_attempts(node)
        else:
            notes["members"] = node.notes["members"]
    if node.notes.get("has_result"):
        run.engine.decisions.of(run).results[node.id] = None
    if node.state != PENDING or node.notes != notes:
        run.move(node, Record(PENDING, attempts, notes=notes or None), "reset")


def _most_attempts(owner: Node) -> int:
    """Its next members count on from here, so that their output does not replace the old."""
    nodes = [owner]
    for node in nodes:
        if node.members:
            nodes += node.members.nodes
    return max(node.attempts for node in nodes)
