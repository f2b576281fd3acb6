"""Taking back jobs that the store has forgotten, on the word of the worker that had them."""

from collections.abc import Mapping

from dagdispatch.readiness.demand import MUTEX
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import PENDING


def adopt(run: Run, token: str, fence: int, worker: str, attempts: Mapping[str, int]) -> bool:
    """Grant a job again, if its tasks are just where they were when it was first granted.

    Adopt jobs in the order of their fences, while nothing is admitted, and survey the run after.
    """
    engine = run.engine
    engine.catch_up()
    while run.agenda and not run.busy:
        engine.catch_up()
    nodes = [run.nodes[task] for task in attempts if task in run.nodes]
    if not nodes or len(nodes) < len(attempts) or run.id not in engine.runs:
        return False
    for node in nodes:
        ready = node.state == PENDING and node.decided and not node.policy.expands
        if not ready or node.attempts + 1 != attempts[node.id]:
            return False
    demand = nodes[0].policy.demand
    if any(
        lack.kind == MUTEX and lack.used for lack in engine.admission.obstacles(run.share, demand)
    ):
        return False
    grant = engine.admission.hold(run.share, demand)
    grant.items = nodes
    engine.open(grant, token=token, fence=fence)
    engine.claimed(token, worker, engine.now)
    return True
