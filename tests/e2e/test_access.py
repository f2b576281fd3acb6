"""Passwords, ACL users, TLS, namespaces, and RQ's own tools."""

import re
import subprocess
import sys

import pytest

from dagdispatch import Client, Graph
from tests.support.faults import HEARTBEAT, finish, gated, running
from tests.support.fleet import ROOT
from tests.support.marks import script
from tests.support.redis_server import free_port
from tests.support.waiting import wait_until

SECRET = "p%40ss"


def with_password(fleet, admin):
    admin.config_set("requirepass", "p@ss")
    return f"redis://:{SECRET}@127.0.0.1:{fleet.redis.port}/3"


def with_the_documented_acl(fleet, admin):
    page = (ROOT / "docs" / "security.md").read_text()
    rules = re.search(r"ACL SETUSER dagdispatch on >PASSWORD (.*?)```", page, re.DOTALL)[1].split()
    admin.execute_command("ACL", "SETUSER", "dagdispatch", "on", ">p@ss", *rules)
    admin.execute_command("ACL", "SETUSER", "default", "resetpass", ">another")
    return f"redis://dagdispatch:{SECRET}@127.0.0.1:{fleet.redis.port}"


def with_tls(fleet, admin):
    key, certificate, port = fleet.folder / "key.pem", fleet.folder / "cert.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    fleet.redis.options = (
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-key-file", key, "--tls-cert-file", certificate),
    )
    fleet.redis.restart()
    untrusted = fleet.cli("runs", "--redis-url", f"rediss://127.0.0.1:{port}")
    assert (untrusted.returncode, "CERTIFICATE_VERIFY_FAILED" in untrusted.stderr) == (3, True)
    return f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"


def with_a_socket(fleet, admin):
    fleet.redis.options = ("--unixsocket", "socket")
    fleet.redis.restart()
    return f"unix://{fleet.redis.folder}/socket"


@pytest.mark.parametrize(
    "secure", [with_password, with_the_documented_acl, with_tls, with_a_socket]
)
def test_both_kinds_of_worker_run_tasks(fleet, secure):
    admin = fleet.redis.client()
    fleet.url = fleet.env["DAGDISPATCH_REDIS_URL"] = secure(fleet, admin)
    fleet.client = Client(fleet.url)
    fleet.start(1).stock_worker("old")
    graph = gated(mutex=["db"], category="api").add_node("b", run=script("echo hi"), queue="old")
    run = running(fleet, graph.depends_on("b", "a"))
    run.pause()
    run.resume()
    finish(fleet, run, "ab")
    assert run.logs("b") == b"hi\n"
    shown = [fleet.cli(command) for command in ("status", "workers", "doctor")]
    assert [each.returncode for each in shown] == [0, 0, 0]
    texts = [p.log.read_text() for p in fleet.processes] + [e.stdout + e.stderr for e in shown]
    assert not re.search(f"{SECRET}|p@ss|Traceback|NOPERM|no permissions", "".join(texts))


def rq_info(fleet):
    command = [sys.executable, "-m", "rq.cli", "info", "--url", fleet.url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_rq_info_shows_our_queues_workers_and_what_they_execute(fleet):
    fleet.quick_clocks(HEARTBEAT)
    fleet.dispatcher()
    worker = fleet.worker(2, "-q", "default", "-q", "gpu")
    run = running(fleet, gated(queue="gpu"))
    shown = wait_until(lambda: re.search(r"(?s).*gpu[^\n]* 1 executing.*", rq_info(fleet)))[0]
    assert re.search(r"default.* 0 executing", shown)
    assert re.search(rf"{worker.pid}\): busy", shown)
    assert "1 workers, 2 queues" in shown
    finish(fleet, run, "a")
    wait_until(lambda: "1 executing" not in rq_info(fleet))


def test_namespaces_share_neither_runs_workers_nor_mutexes(fleet):
    fleet.start(2)
    first = running(fleet, gated(mutex=["db"]))
    with Client(fleet.url, "other") as other:
        fleet.dispatcher("--namespace", "other")
        run = other.submit(Graph().add_node("b", run=script(), mutex=["db"]))
        assert other.session.fleet().workers == {}
        fleet.spawn("rq.cli", "worker", "--url", fleet.url, "other.default")
        assert run.wait(60).state == "success"
        assert [status.run for status in other.runs()] == [run.id]
    finish(fleet, first, "ab")
