"""Asks the HTTP servers that a test has started, on loopback."""

from http.client import HTTPConnection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.redis_server import free_port
from tests.support.waiting import wait_until


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict


def fetch(port, path, method="GET", body=None, **headers):
    """None while nothing listens."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), dict(response.headers))
    except ConnectionError:
        return None
    finally:
        connection.close()


def listening(port):
    wait_until(lambda: fetch(port, "/healthz"), what=f"port {port}")
    return port


def start_dashboard(fleet, **env):
    port = free_port()
    fleet.spawn("dagdispatch", "dashboard", "--port", port, env=env)
    return listening(port)


def scrape(port):
    """Each sample by its name without the prefix, then its labels' values: `tasks:success`."""
    return {
        ":".join([sample.name.removeprefix("dagdispatch_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(fetch(port, "/metrics").text)
        for sample in family.samples
    }
