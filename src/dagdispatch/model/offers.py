"""What workers offer, what tasks request of one, and where a job was put."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from typing import Final, NamedTuple

from dagdispatch.model.values import in_bytes
from dagdispatch.phrases import amount_of_bytes, quoted

CPU, MEMORY, GPU = "cpu", "memory", "gpu"
MOST_IDS: Final = 4096
_MOST: Final = 10**16
_LEAST_MEMORY: Final = 1 << 20
_MEANT: Final = {"cpus": CPU, "cores": CPU, "gpus": GPU, "mem": MEMORY, "ram": MEMORY}

Offer = Mapping[str, float | list[str]]
"""Of each resource an amount, or the ids of its devices."""
Requests = tuple[tuple[str, float], ...]


class Room(NamedTuple):
    """One worker, as placement sees it."""

    queues: Sequence[str]
    slots: float
    offer: Offer
    sees_storage: bool = True


class Placement(NamedTuple):
    worker: str
    devices: dict[str, list[str]]


def own_queue(worker: str) -> str:
    """The queue of the jobs that only this worker may claim. No real queue's name has a comma."""
    return f",on,{worker}"


def size_of(offered: float | Sequence[str]) -> float:
    return offered if isinstance(offered, int | float) else len(offered)


def lacking(offer: Offer, requests: Iterable[tuple[str, float]]) -> list[str]:
    """The resources of which even the whole offer is too little."""
    return [name for name, amount in requests if amount > size_of(offer.get(name, 0))]


def shown(name: str, amount: float) -> str:
    return amount_of_bytes(amount) if name == MEMORY else f"{round(amount, 6):,.15g}"


def told(amounts: Iterable[tuple[str, float]]) -> str:
    """
    >>> told([("cpu", 0.5), ("memory", 2**33)])
    'cpu 0.5, memory 8 GiB'
    """
    return ", ".join(f"{name} {shown(name, amount)}" for name, amount in amounts)


def refusal(task: str, requests: Requests, offer: Offer) -> str:
    """Why a local run cannot meet a task's requests."""
    short = lacking(offer, requests)
    has = told((name, size_of(offer.get(name, 0))) for name in short)
    needs = told(each for each in requests if each[0] in short)
    return (
        f"task {quoted(task)} requests {needs}, and this machine offers {has}. Ask for less, or "
        f"submit with --offer {short[0]}=AMOUNT"
    )


def read_name(text: str) -> str:
    """A resource's name. Raises ValueError, as `read_amount` and `read_offered` do."""
    if not re.fullmatch(r"[a-z][a-z0-9_./-]{0,63}", name := text.strip().lower()):
        raise ValueError(f"{quoted(text)} is no name for a resource: use letters, digits and _")
    if name in _MEANT:
        raise ValueError(f"{quoted(text)} is called {_MEANT[name]}")
    return re.sub(r"[./-]", "_", name)


def read_amount(name: str, given: object) -> float:
    """
    >>> read_amount("cpu", "500m"), read_amount("memory", "1.5Gi"), read_amount("licences", 2)
    (0.5, 1610612736, 2)
    """
    text, example = str(given).strip(), {CPU: "4, 0.5 or 500m", MEMORY: "512Mi or 8Gi"}.get(name, 2)
    try:
        amount = float(text[:-1]) / 1000 if name == CPU and text.endswith("m") else float(text)
    except ValueError:
        amount = -1 if name in (CPU, GPU) or (size := in_bytes(text)) is None else size
    if not (isfinite(amount) and 0 <= amount <= _MOST):
        raise ValueError(f"{quoted(text)} is no amount of {name}; write it like {example}")
    if name == MEMORY and 0 < amount < _LEAST_MEMORY:
        raise ValueError(
            f"{quoted(text)} of memory is only {amount:g} bytes; write it like {example}"
        )
    if 0 < amount < 1e-6:
        raise ValueError(f"{quoted(text)} of {name} is less than the least amount, 0.000001")
    if name == GPU and amount != int(amount):
        raise ValueError(f"a gpu has one holder, so {quoted(text)} must be a whole number")
    return int(amount) if amount == int(amount) else amount


def read_offered(name: str, given: object) -> float | list[str]:
    """
    >>> read_offered("gpu", "3,"), read_offered("gpu", "3"), read_offered("port", [80, 81])
    (['3'], 3, ['80', '81'])
    """
    if isinstance(given, str) and "," in given:
        given = given.strip().removesuffix(",").split(",")
    if not isinstance(given, list | tuple):
        return read_amount(name, given)
    ids = [str(each).strip() for each in given]
    if name == MEMORY:
        raise ValueError("memory has no ids; write it without commas, like 64Gi")
    if not all(re.fullmatch(r"[!-+\--~]+", each) for each in ids) or len(ids) > MOST_IDS:
        raise ValueError(f"ids are not empty, have no spaces, and are at most {MOST_IDS:,}")
    if len({*ids}) < len(ids):
        raise ValueError("an id is given twice")
    return ids
