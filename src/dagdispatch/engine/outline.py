"""Picks the few tasks of a run that its history is made of."""

from collections import Counter
from heapq import nsmallest
from itertools import islice
from typing import Final

from dagdispatch.engine.changes import Outline
from dagdispatch.engine.nodes import Node
from dagdispatch.engine.run import PAGE, Run
from dagdispatch.model.labels import family
from dagdispatch.model.states import SKIPPED, SUCCESS

FAMILIES: Final = 100
_EACH: Final = 20
_IN_ALL: Final = 400
_PASSED: Final = 1000


def outline(run: Run) -> Outline:
    failures = [run.nodes[id] for id in islice(run.failures, _EACH) if id in run.nodes]
    nodes, taken, chosen = failures + _firsts(run.root.nodes), Counter[str](), dict[str, None]()
    for node in nodes:
        name = family(node.id)
        room = taken[name] < _EACH and len(chosen) < _IN_ALL if name in taken else True
        if room and node.id not in chosen:
            if name not in taken and len(taken) == FAMILIES:
                break
            taken[name] += 1
            chosen[node.id] = None
            nodes += _firsts(node.members.nodes) if node.members else ()
        if len(nodes) > 2 * PAGE:
            del nodes[2 * PAGE :]
    ordered = run.nodes.values() if run.policies.ordered and run.header.state != SUCCESS else ()
    passed = (
        n.id
        for n in ordered
        if n.row and n.policy.task.in_order and n.counts_as in (SUCCESS, SKIPPED)
    )
    return Outline([*chosen], [*islice(passed, _PASSED)])


def _firsts(nodes: list[Node]) -> list[Node]:
    """In the file's order, so that each run of a graph gives the same."""
    return nsmallest(PAGE // 2, nodes[:PAGE], key=lambda node: node.order & 0xFFFFFFFF)
