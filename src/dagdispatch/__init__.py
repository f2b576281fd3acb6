"""dagdispatch: run a graph of tasks on a fleet of workers, or on a laptop.

Names load on first use, so importing the package costs neither redis, rq nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dagdispatch.version import __version__ as __version__

if TYPE_CHECKING:
    from dagdispatch.client.client import Client as Client
    from dagdispatch.client.handle import RunHandle as RunHandle
    from dagdispatch.errors import DagDispatchError as DagDispatchError
    from dagdispatch.errors import NoDispatcherError as NoDispatcherError
    from dagdispatch.errors import NotFoundError as NotFoundError
    from dagdispatch.errors import RefusedError as RefusedError
    from dagdispatch.errors import ServerError as ServerError
    from dagdispatch.errors import StorageError as StorageError
    from dagdispatch.errors import UsageError as UsageError
    from dagdispatch.errors import WaitTimeoutError as WaitTimeoutError
    from dagdispatch.manifest.checker import load as load
    from dagdispatch.manifest.decorators import graph as graph
    from dagdispatch.manifest.decorators import shell as shell
    from dagdispatch.manifest.decorators import task as task
    from dagdispatch.model.errors import CycleError as CycleError
    from dagdispatch.model.errors import DuplicateTaskError as DuplicateTaskError
    from dagdispatch.model.errors import ExpansionError as ExpansionError
    from dagdispatch.model.errors import GraphError as GraphError
    from dagdispatch.model.errors import InvalidGraphError as InvalidGraphError
    from dagdispatch.model.errors import UnknownDependencyError as UnknownDependencyError
    from dagdispatch.model.errors import UnknownTaskError as UnknownTaskError
    from dagdispatch.model.graph import Graph as Graph
    from dagdispatch.model.plugins import register_filter as register_filter
    from dagdispatch.model.plugins import register_rule as register_rule
    from dagdispatch.model.plugins import register_sorter as register_sorter
    from dagdispatch.model.records import Event as Event
    from dagdispatch.model.rules import Tally as Tally
    from dagdispatch.model.task import Task as Task
    from dagdispatch.planning.ready import get_ready as get_ready
    from dagdispatch.planning.ready import what_blocks as what_blocks
    from dagdispatch.planning.state import State as State
    from dagdispatch.planning.traversal import Traversal as Traversal
    from dagdispatch.queries.views import ClaimedTask as ClaimedTask
    from dagdispatch.queries.views import Overview as Overview
    from dagdispatch.queries.views import Reason as Reason
    from dagdispatch.queries.views import Status as Status
    from dagdispatch.queries.views import TaskView as TaskView
    from dagdispatch.queries.views import Why as Why
    from dagdispatch.worker.current import Fail as Fail
    from dagdispatch.worker.current import Skip as Skip
    from dagdispatch.worker.current import context as context

_HOMES = {
    "client.client": "Client",
    "client.handle": "RunHandle",
    "queries.views": "ClaimedTask Overview Reason Status TaskView Why",
    "errors": "DagDispatchError NoDispatcherError NotFoundError RefusedError"
    " ServerError StorageError UsageError WaitTimeoutError",
    "model.graph": "Graph",
    "model.errors": "CycleError DuplicateTaskError ExpansionError GraphError"
    " InvalidGraphError UnknownDependencyError UnknownTaskError",
    "model.task": "Task",
    "manifest.decorators": "graph shell task",
    "manifest.checker": "load",
    "planning.ready": "get_ready what_blocks",
    "planning.state": "State",
    "planning.traversal": "Traversal",
    "model.plugins": "register_filter register_rule register_sorter",
    "model.records": "Event",
    "model.rules": "Tally",
    "worker.current": "Fail Skip context",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
