"""The webhooks that are still to be delivered: one sorted set, by when each is next due."""

from msgspec import Struct, json

from dagdispatch.model.records import Counts, Header
from dagdispatch.state.channel import Channel
from dagdispatch.state.codec import encode
from dagdispatch.state.commit import Commit
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import RunInfo


class Notice(Struct):
    """The body of the request."""

    id: str
    """The same in every delivery of one ending. A retried run ends again, with another id."""
    namespace: str
    run: str
    name: str
    key: str | None
    state: str
    reason: str | None
    counts: dict[str, int]
    created: float
    ended: float


class Delivery(Struct):
    """It holds all that it needs, because it may outlast its run."""

    url: str
    notice: Notice


def queue_webhook(commit: Commit, info: RunInfo, header: Header, counts: Counts) -> None:
    """Add to the commit that ends a run, so that both are stored or neither is."""
    if info.webhook and header.ended is not None:
        notice = Notice(
            id=f"{info.id}-{(header.started - info.created) * 1e6:.0f}-{header.state}",
            namespace=commit.keys.namespace,
            run=info.id,
            name=info.name,
            key=info.key,
            state=header.state,
            reason=header.reason,
            counts={"total": counts.total, **counts.states},
            created=info.created,
            ended=header.ended,
        )
        commit.write("ZADD", commit.keys.webhooks, 0, encode(Delivery(info.webhook, notice)))


class Outbox:
    """A delivery is known by its stored form."""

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
