"""The runs that end with their submitters. A dispatcher cancels one whose submitter is silent."""

from dagdispatch.state.channel import Channel, script
from dagdispatch.state.keys import Keys


def renew_tie(channel: Channel, keys: Keys, run: str) -> None:
    channel.call(script("tie", [keys.ties], run))


def untie(channel: Channel, keys: Keys, run: str) -> None:
    channel.one("ZREM", keys.ties, run)
