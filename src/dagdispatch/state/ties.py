"""The runs that end with their submitters. A dispatcher cancels one whose submitter is silent."""

from dagdispatch.state.channel import Channel
from dagdispatch.state.keys import Keys


def renew_tie(channel: Channel, keys: Keys, run: str) -> None:
    channel.one("ZADD", keys.ties, channel.now(), run)


def untie(channel: Channel, keys: Keys, run: str) -> None:
    channel.one("ZREM", keys.ties, run)
