"""Views: which changes to a shipped run's files an attempt sees.

A *layer* adds one attempt's changes to the view that the attempt saw. It is named by its content,
as a commit is in git. A view is the ids of some layers, and stands for those and all below them.
"""

import json
from collections.abc import Iterable, MutableMapping
from hashlib import sha256
from typing import Final, NamedTuple

from dagdispatch.model.task import Task

_MOST_HEADS: Final = 16


class Layer(NamedTuple):
    seen: str
    """The view below it."""
    task: str | None = None
    changes: str | None = None
    """Their tree in storage. Without one, the layer only joins views, or drops changes."""
    drops: tuple[str, ...] = ()
    """Layers whose changes count no longer, since their tasks were reset."""


def heads(view: str) -> list[str]:
    return view.split("+") if view else []


def add_layer(layer: Layer, new: MutableMapping[str, Layer]) -> str:
    """The view that ends in `layer`, which is put into `new` to be stored."""
    id = sha256(json.dumps(layer).encode()).hexdigest()[:20]
    new[id] = layer
    return id


def joined(views: Iterable[str], new: MutableMapping[str, Layer]) -> str:
    """The view of all that these see."""
    ids = sorted({head for view in views for head in heads(view)})
    return "+".join(ids) if len(ids) <= _MOST_HEADS else add_layer(Layer("+".join(ids)), new)


def lists_inputs(task: Task) -> bool:
    """Whether it names its inputs. If not, its key in the cache rests on its whole view."""
    return task.inputs is not None or "inputs" in (task.cache or {})
