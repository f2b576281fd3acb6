"""The webhooks that are still to be delivered: one sorted set, by when each is next due."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, json

from dagdispatch.state.channel import Call, Channel, script
from dagdispatch.state.codec import encode
from dagdispatch.state.commit import flat
from dagdispatch.state.keys import Keys
from dagdispatch.state.notices import Notice
from dagdispatch.state.stored import Hook, hooks_of


class Delivery(Struct):
    """A notice that is owed to one webhook. It has all that it needs: it may outlast its run."""

    url: str
    notice: Notice
    name: str = ""
    """The webhook's name, if it has no `url`. The dispatcher's environment then has that."""
    since: float = 0.0
    """When it was first owed, if not at its run's end."""


def wanted(webhook: object, event: str) -> list[Hook]:
    return [hook for hook in hooks_of(webhook) if event in hook.on] if webhook else []


def queueing(keys: Keys, hooks: Sequence[Hook], notice: Notice, since: float = 0) -> Iterator[Call]:
    for hook in hooks:
        yield "ZADD", keys.webhooks, 0, encode(Delivery(hook.url, notice, hook.name, since))


class Deadlines:
    """The runs whose webhooks want to hear if they are late, by when they are due."""

    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._key = keys.deadlines
        self._channel = channel

    def passed(self, now: float) -> list[str]:
        found = self._channel.one("ZRANGEBYSCORE", self._key, "-inf", f"({now}", "LIMIT", 0, 100)
        return [run.decode() for run in found]

    def settle(self, run: str, calls: Sequence[Call] = ()) -> None:
        """Make the calls, unless someone else has dealt with this run."""
        self._channel.call(script("settle", [self._key], run, *flat(calls)))


class Outbox:
    """The deliveries that are owed. Each is known by its stored form."""

    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._key = keys.webhooks
        self._channel = channel

    def __len__(self) -> int:
        return int(self._channel.one("ZCARD", self._key))

    def due(self, now: float, most: int) -> dict[bytes, Delivery]:
        found = self._channel.one("ZRANGEBYSCORE", self._key, "-inf", now, "LIMIT", 0, most)
        return {text: json.decode(text, type=Delivery) for text in found}

    def postpone(self, stored: bytes, until: float) -> None:
        self._channel.one("ZADD", self._key, "XX", until, stored)

    def drop(self, stored: bytes) -> None:
        self._channel.one("ZREM", self._key, stored)
