"""dagdispatch: run a graph of tasks on a fleet of workers, or on a laptop.

Names load on first use, so importing the package costs neither redis, rq nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dagdispatch.errors import DagDispatchError as DagDispatchError
    from dagdispatch.worker.current import Fail as Fail
    from dagdispatch.worker.current import Skip as Skip
    from dagdispatch.worker.current import context as context

_HOMES = {
    "worker.current": ("Fail", "Skip", "context"),
    "errors": ("DagDispatchError",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
