"""The errors of talking to a server and steering runs. Those of graphs are in `model.errors`."""


class DagDispatchError(Exception):
    """The root of every error that dagdispatch raises on purpose. Its text is for people."""

    exit_code = 2


class UsageError(DagDispatchError, ValueError):
    """An argument or a setting that cannot be used."""


class NotFoundError(DagDispatchError, LookupError):
    """No such run, task, attempt or schedule."""


class RefusedError(DagDispatchError):
    """A request that the run's present state does not allow."""


class ServerError(DagDispatchError):
    """The server cannot be reached, or cannot serve now. Trying again later may work."""

    exit_code = 3


class UnfitServerError(ServerError):
    """The server answers, but its settings or stored format rule it out."""


class NoDispatcherError(DagDispatchError):
    """A request needs a dispatcher's answer, and none is running."""

    exit_code = 3


class WaitTimeoutError(DagDispatchError, TimeoutError):
    """A wait ran out of time. What it waited for goes on."""

    exit_code = 1


class StorageError(DagDispatchError):
    """Bytes cannot be stored or read, and trying again will not help."""


class MissingBlobError(StorageError):
    """Storage answers, but lacks a blob."""


class StorageAwayError(ServerError):
    """Storage cannot be reached from here now."""
