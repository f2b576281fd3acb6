"""Asks the HTTP servers that a test has started, on loopback."""

import select
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from socketserver import BaseRequestHandler, ThreadingTCPServer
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


@contextmanager
def tls_proxy(folder, port):
    """Gives the port of a proxy that ends TLS and passes every header on as it is."""
    pem = folder / "proxy.pem"
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    class Relay(BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection(("127.0.0.1", port)) as inner,
            ):
                while True:
                    source = select.select([outer, inner], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (inner if source is outer else outer).sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def scrape(port):
    """Each sample by its name without the prefix, then its labels' values: `tasks:success`."""
    return {
        ":".join([sample.name.removeprefix("dagdispatch_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(fetch(port, "/metrics").text)
        for sample in family.samples
    }
