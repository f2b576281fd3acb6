"""Where a server is, and whether it is fit to hold runs."""

from typing import Any, Final, Self
from urllib.parse import SplitResult, parse_qs, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError, UnfitServerError, UsageError
from dagdispatch.state.channel import Channel, ReconnectingChannel
from dagdispatch.state.keys import DEFAULT_NAMESPACE, FORMAT, OUTDATED, Keys
from dagdispatch.state.sentinel import Master, Sentinels

TIMEOUT: Final = 5.0
OLDEST_SERVER: Final = (6, 2)
_SENTINEL: Final = "+sentinel"
_URL_FORMS: Final = (
    "Write it as redis://[user:password@]host:port/db, rediss://..., unix:///path or "
    "redis+sentinel://host:port,host:port/service/db, with special characters percent-encoded."
)

Options = dict[str, Any]


class OutdatedError(ServerError):
    """The stored format is an earlier one, so nothing new may be stored."""


class Server:
    """A namespace on a server. It holds no connection, so it may cross threads and forks."""

    shared = True
    """False for the private server of local runs."""
    storage_folder: str | None = None
    """That server's storage, which needs no address."""

    def __init__(self, url: str, namespace: str = DEFAULT_NAMESPACE) -> None:
        self.url = url
        self.keys = Keys(namespace)
        try:
            parts = urlsplit(url)
            self._settings, sentinels = _read(parts)
        except ValueError:
            # The parser's own message may quote a password.
            raise UsageError(f"The server's URL cannot be read. {_URL_FORMS}") from None
        self.label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        """The URL without credentials."""
        self._master = Master(sentinels.ask, _following()) if sentinels else None

    @classmethod
    def from_client(cls, client: redis.Redis, namespace: str) -> Self:
        """The server that an existing redis-py client talks to."""
        pool = client.connection_pool
        server = cls("redis://", namespace)
        server.url = ""
        kept = {
            name: value
            for name, value in pool.connection_kwargs.items()
            if not name.startswith(("maint", "orig_", "oss_", "himport_"))
        }
        server._settings = kept | {"connection_class": pool.connection_class}
        if isinstance(pool, redis.SentinelConnectionPool):
            server._master = Master(lambda _: pool.get_master_address(), _following())
        server.label = kept.get("path") or f"{kept.get('host', 'RQ')}:{kept.get('port', '')}"
        return server

    @classmethod
    def from_rq(cls, client: redis.Redis, address: str) -> Self:
        return cls.from_client(client, address.partition(":")[0])

    @property
    def namespace(self) -> str:
        return self.keys.namespace

    @property
    def passwords(self) -> list[str]:
        asked = parse_qs(urlsplit(self.url).query).get("sentinel_password", [])
        return [each for each in (self._settings.get("password"), *asked) if isinstance(each, str)]

    def __str__(self) -> str:
        default = self.namespace == DEFAULT_NAMESPACE
        return self.label if default else f"{self.label} (namespace {self.namespace})"

    def channel(self, timeout: float = TIMEOUT) -> Channel:
        return Channel(lambda: self.connection(timeout), self.label, timeout, self._master)

    def client_channel(self) -> Channel:
        return ReconnectingChannel(
            lambda: self.connection(TIMEOUT), self.label, TIMEOUT, self._master
        )

    def connection(self, timeout: float) -> redis.Connection:
        settings: Options = self._settings | {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
            "decode_responses": False,
            "retry": Retry(NoBackoff(), 0),
            "driver_info": None,
        }
        if self._master:
            settings["host"], settings["port"] = self._master.locate(timeout)
        try:
            connection: redis.Connection = settings.pop("connection_class", redis.Connection)(
                **settings
            )
        except TypeError:
            raise UsageError(f"The URL of {self.label} has an unknown option.") from None
        return connection

    def check(self, channel: Channel | None = None) -> None:
        """Refuse a server that would lose or misread runs, and stamp the format on a new one."""
        own = channel or self.channel()
        try:
            self._check_settings(own.info("default"))
            stored = own.one("HGET", self.keys.meta, "format")
            if stored is None:
                own.one("HSETNX", self.keys.meta, "format", FORMAT)
            self.check_format(stored, own)
            if stored in OUTDATED:
                self._outdated(own)
        finally:
            if channel is None:
                own.close()

    def check_format(self, stored: bytes | None, channel: Channel) -> None:
        """Before reading. Runs can be read in an earlier format too."""
        if stored not in (None, b"%d" % FORMAT, *OUTDATED):
            raise UnfitServerError(
                f"{self} holds runs in format {(stored or b'').decode(errors='replace')}, and this "
                f"version reads up to format {FORMAT}. Upgrade dagdispatch."
            )

    def _outdated(self, channel: Channel) -> None:
        raise OutdatedError(
            f"{self} holds runs in an earlier format. A dispatcher of this version migrates them, "
            "once the earlier version's workers and dispatchers have stopped."
        )

    def _check_settings(self, info: dict[str, str]) -> None:
        version = info.get("redis_version")
        if "run_id" not in info:
            problem = "does not show its run_id, so a restart would go unnoticed. Allow INFO"
        elif info.get("cluster_enabled") == "1":
            problem = "is a Redis Cluster. Use one server, or Sentinel, for each namespace"
        elif "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
            problem = "is a Sentinel. Write its URL as redis+sentinel://host:port/service"
        elif version and tuple(map(int, version.split(".")[:2])) < OLDEST_SERVER:
            problem = f"runs Redis {version}. It needs 6.2 or later"
        elif (
            info.get("maxmemory_policy", "").startswith("allkeys") and info.get("maxmemory") != "0"
        ):
            problem = "evicts keys when it is full. Set maxmemory-policy to noeviction"
        else:
            return
        raise UnfitServerError(f"The server at {self.label} {problem}.")


def _following() -> float:
    """How long Sentinel's word on the master is trusted."""
    return Clocks.from_env().heartbeat / 2


def _read(parts: SplitResult) -> tuple[Options, Sentinels | None]:
    parts.geturl().encode()
    credentials, at, hosts = parts.netloc.rpartition("@")
    if hosts if parts.scheme == "unix" else "@" in parts.path + parts.query + parts.fragment:
        raise ValueError("a password with an unescaped character")
    if not parts.scheme.endswith(_SENTINEL):
        if parts.scheme != "unix" and not (parts.path.strip("/") or "0").isdecimal():
            raise ValueError("no database number")
        _host(parts)
        plain = f"{parts.scheme}://{parts.netloc}{parts.path}?{parts.query}"
        settings: Options = parse_url(plain)
        settings.pop("max_connections", None)
        return settings, None

    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service name")
    listed = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(_host(address), address.port or 26379) for address in listed]
    scheme = parts.scheme.removesuffix(_SENTINEL)
    master = _read(urlsplit(f"{scheme}://{credentials}{at}master/{database}?{parts.query}"))[0]
    asking = {name: value for name, value in master.items() if name.startswith("ssl_")}
    asking["ssl"] = scheme == "rediss"
    for name in ("username", "password"):
        asking[name] = master.pop(f"sentinel_{name}", None)
    return master, Sentinels(addresses, service, asking)


def _host(parts: SplitResult) -> str:
    return (parts.hostname or "localhost").encode("idna").decode()
