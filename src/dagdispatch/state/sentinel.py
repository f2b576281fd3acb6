"""Follows the master that Sentinel names, since one that was replaced may go on answering."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import redis

Address = tuple[str, int]


class Master:
    """Where the master is. One answer serves all of a process's connections for a while."""

    def __init__(self, ask: Callable[[float], Address], period: float) -> None:
        self._ask = ask
        self._period = period
        self._address: Address = "", 0
        self._good_until = 0.0

    def locate(self, timeout: float) -> Address:
        asked = time.monotonic()
        try:
            self._address = self._ask(timeout)
        except redis.ConnectionError:
            # Its own message lists the clients' settings.
            raise redis.ConnectionError("no Sentinel names a master for the service") from None
        self._good_until = asked + self._period
        return self._address

    def confirm(self, connection: redis.Connection, timeout: float) -> None:
        address = self._address if time.monotonic() < self._good_until else self.locate(timeout)
        if address != (connection.host, connection.port):
            raise redis.ConnectionError("Sentinel has named another master")


class Sentinels:
    def __init__(
        self, addresses: Sequence[Address], service: str, settings: Mapping[str, Any]
    ) -> None:
        self._addresses = list(addresses)
        self._service = service
        self._settings = settings

    def ask(self, timeout: float) -> Address:
        addresses = self._addresses
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": None}
        group = redis.Sentinel(addresses, sentinel_kwargs={**self._settings, **options})
        clients = list(group.sentinels)
        try:
            master: Address = group.discover_master(self._service)
        finally:
            for client in clients:
                client.close()
        # Ask the one that answered first next time: a silent one costs a timeout.
        self._addresses = [addresses[clients.index(client)] for client in group.sentinels]
        return master
