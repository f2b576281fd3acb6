"""What a submitter and its run's pool say to each other, over a socket pair."""

from typing import Final

from msgspec import Struct

JOINED: Final = b"joined\n"
"""The pool's answer to its orders. Any other line says why it could not start."""
OWNED: Final = b"o"
"""The run exists. If the socket closes after this, the submitter was killed."""
RELEASED: Final = b"r"
"""The run exists, and goes on without the submitter."""
RETIRED: Final = b"retired\n"
"""The pool's last word: the run has ended, and its calls' exit handlers have run."""


class Place(Struct):
    """What a run's later pools take over from its first. It is kept in the pool's lock file."""

    directory: str
    slots: int
    script_folder: str | None = None
    variables: list[str] = []
    """The names in the environment of the latest pool."""


class Orders(Struct):
    """The first line."""

    namespace: str
    run: str
    place: Place
    import_path: list[str]


def pool_queue(run: str) -> str:
    return f"local-{run}"
