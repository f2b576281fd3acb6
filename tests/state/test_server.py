"""Servers that are refused, URLs that cannot be read, and passwords that stay secret."""

import traceback

import pytest

from dagdispatch.errors import DagDispatchError, UnfitServerError, UsageError
from dagdispatch.state.server import Server
from tests.support.redis_server import RedisServer, free_port

SECRET = "hunter2"


@pytest.fixture
def start(tmp_path):
    servers = []
    yield lambda *options: servers.append(RedisServer(tmp_path, *options)) or servers[-1]
    for server in servers:
        server.kill()


def refusal(url, kind=DagDispatchError):
    with pytest.raises(kind) as error:
        Server(url).check()
    assert SECRET not in "".join(traceback.format_exception(error.value))
    return str(error.value)


def test_a_new_namespace_is_stamped_and_another_format_is_refused(store):
    store.server.check()
    assert store.redis.hget(store.keys.meta, "format") == b"2"
    store.redis.hset(store.keys.meta, "format", 3)
    for use in (store.server.check, lambda: store.runs.find(None)):
        with pytest.raises(UnfitServerError, match="format 3"):
            use()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"], "noeviction"),
        (["--cluster-enabled", "yes", "--cluster-port", None], "Redis Cluster"),
        (["--user", "default", "on", "nopass", "~*", "+@all", "-info"], "Allow INFO"),
    ],
)
def test_a_server_that_would_lose_runs_is_refused(start, options, words):
    server = start(*(option or free_port() for option in options))
    assert words in refusal(server.url, UnfitServerError)


def test_evicting_only_keys_that_expire_anyway_is_accepted(start):
    server = start("--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")
    Server(server.url).check()
    assert server.client().exists("dagdispatch:default:meta")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        f"user:{SECRET}@host",
        f"http://:{SECRET}@host",
        f"redis://:{SECRET}",
        f"redis://:{SECRET}/x@host",
        f"redis://:1#{SECRET}@host",
        f"redis://:1?{SECRET}@host",
        f"redis://:{SECRET}\udcff@host",
        f"redis://:{SECRET}@host:port",
        f"redis://:{SECRET}@host/db",
        f"redis://:{SECRET}@[host",
        f"redis://:{SECRET}@a..b",
        f"redis://:{SECRET}@host?db=x",
        f"unix://:{SECRET}/x@/path",
        f"redis+sentinel://:{SECRET}@host",
    ],
    ids=ascii,
)
def test_a_url_that_cannot_be_read_is_refused_without_quoting_it(url):
    with pytest.raises(UsageError, match="Write it as") as error:
        Server(url)
    assert SECRET not in "".join(traceback.format_exception(error.value))


def test_no_error_about_a_server_shows_a_password(start, tmp_path):
    at = f"127.0.0.1:{start('--requirepass', 'another').port}"
    assert "refused" in refusal(f"redis://:{SECRET}@{at}")
    assert "refused" in refusal(f"redis://{at}?password={SECRET}")
    assert "unknown option" in refusal(f"redis://:{SECRET}@{at}?colour=red")
    assert "Cannot reach" in refusal(f"unix://:{SECRET}@{tmp_path}/none")
    assert "no Sentinel" in refusal(f"redis+sentinel://{at}/main?sentinel_password={SECRET}")
