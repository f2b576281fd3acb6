"""dagdispatch: run a graph of tasks on a fleet of workers, or on a laptop.

Names load on first use, so importing the package costs neither redis, rq nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dagdispatch.client import Client as Client
    from dagdispatch.client import RunHandle as RunHandle
    from dagdispatch.client.views import ClaimedTask as ClaimedTask
    from dagdispatch.client.views import Overview as Overview
    from dagdispatch.client.views import Reason as Reason
    from dagdispatch.client.views import Status as Status
    from dagdispatch.client.views import TaskView as TaskView
    from dagdispatch.client.views import Why as Why
    from dagdispatch.errors import DagDispatchError as DagDispatchError
    from dagdispatch.errors import NoDispatcherError as NoDispatcherError
    from dagdispatch.errors import NotFoundError as NotFoundError
    from dagdispatch.errors import RefusedError as RefusedError
    from dagdispatch.errors import ServerError as ServerError
    from dagdispatch.errors import UsageError as UsageError
    from dagdispatch.errors import WaitTimeoutError as WaitTimeoutError
    from dagdispatch.graph.dag import Graph as Graph
    from dagdispatch.graph.errors import CycleError as CycleError
    from dagdispatch.graph.errors import DuplicateTaskError as DuplicateTaskError
    from dagdispatch.graph.errors import ExpansionError as ExpansionError
    from dagdispatch.graph.errors import GraphError as GraphError
    from dagdispatch.graph.errors import InvalidGraphError as InvalidGraphError
    from dagdispatch.graph.errors import UnknownDependencyError as UnknownDependencyError
    from dagdispatch.graph.errors import UnknownTaskError as UnknownTaskError
    from dagdispatch.graph.task import Task as Task
    from dagdispatch.manifest import load as load
    from dagdispatch.planning.ready import get_ready as get_ready
    from dagdispatch.planning.ready import what_blocks as what_blocks
    from dagdispatch.planning.state import State as State
    from dagdispatch.planning.traversal import Traversal as Traversal
    from dagdispatch.readiness.plugins import register_filter as register_filter
    from dagdispatch.readiness.plugins import register_rule as register_rule
    from dagdispatch.readiness.plugins import register_sorter as register_sorter
    from dagdispatch.readiness.records import Event as Event
    from dagdispatch.readiness.rules import Tally as Tally
    from dagdispatch.worker.current import Fail as Fail
    from dagdispatch.worker.current import Skip as Skip
    from dagdispatch.worker.current import context as context

_HOMES = {
    "client": ("Client", "RunHandle"),
    "graph.dag": ("Graph",),
    "graph.errors": (
        "CycleError",
        "DuplicateTaskError",
        "ExpansionError",
        "GraphError",
        "InvalidGraphError",
        "UnknownDependencyError",
        "UnknownTaskError",
    ),
    "graph.task": ("Task",),
    "manifest": ("load",),
    "planning.ready": ("get_ready", "what_blocks"),
    "planning.state": ("State",),
    "planning.traversal": ("Traversal",),
    "readiness.plugins": ("register_filter", "register_rule", "register_sorter"),
    "readiness.rules": ("Tally",),
    "worker.current": ("Fail", "Skip", "context"),
    "client.views": ("ClaimedTask", "Overview", "Reason", "Status", "TaskView", "Why"),
    "readiness.records": ("Event",),
    "errors": (
        "DagDispatchError",
        "NoDispatcherError",
        "NotFoundError",
        "RefusedError",
        "ServerError",
        "UsageError",
        "WaitTimeoutError",
    ),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
