import json
import shutil
import signal
import subprocess

import pytest
from flask import Flask

from dagdispatch import Graph, load
from dagdispatch.dashboard.probes import add_health
from dagdispatch.dispatcher.service import Dispatcher
from tests.support.redis_server import free_port
from tests.support.waiting import wait_until
from tests.support.web import fetch, listening, scrape


def metered_dispatcher(fleet):
    port = free_port()
    fleet.dispatcher("--metrics-port", port)
    return listening(port)


def shows(port, expected):
    wait_until(lambda: expected.items() <= scrape(port).items(), what=expected)


def test_backlog_shows_with_no_worker_and_reads_zero_once_the_pool_has_gone(fleet):
    port = metered_dispatcher(fleet)
    graph = Graph().add_node("last", run="true", queue="gpu")
    for name in "abc":
        graph = graph.add_node(name, run="sleep 0.03", queue="gpu").depends_on("last", name)
    run = fleet.client.submit(graph)
    shows(port, {"queue_backlog:gpu": 3, "queue_slots:gpu": 0, "tasks:pending": 4, "workers": 0})
    run.pause()
    shows(port, {"queue_backlog:gpu": 0, "runs:paused": 1})
    run.resume()

    worker = fleet.worker(2, "-q", "gpu")
    shows(port, {"queue_slots:gpu": 2, "task_run_seconds_count": 4, "runs_ended_total:success": 1})
    worker.terminate()
    shows(port, {"workers": 0, "queue_backlog:gpu": 0, "queue_in_flight:gpu": 0})
    figures = scrape(port)
    assert figures["tasks:success"] == figures["task_wait_seconds_count"] == 4
    assert figures["task_run_seconds_bucket:0.025"] <= 1
    assert figures["task_wait_seconds_bucket:0.025"] <= 1, "three waited for a worker to start"
    assert scrape(metered_dispatcher(fleet)) == figures, "a standby gives the same"


def test_only_what_more_workers_could_start_is_startable(fleet):
    port = metered_dispatcher(fleet)
    path = fleet.folder / "graph.yaml"
    path.write_text("""
        caps: {db: 3}
        budgets: {gb: 0.3}
        defaults: {run: sleep 60, matrix: {n: [1, 2, 3, 4, 5]}}
        tasks:
          a: {queue: free}
          b: {queue: locked, mutex: m}
          c: {queue: capped, category: db}
          d: {queue: costly, resources: {gb: 0.1}}
    """)
    fleet.client.submit(load(path))
    path.write_text("maxParallel: 2\ntasks: {a: {run: ':', matrix: {n: [1, 2, 3]}}}")
    fleet.client.submit(load(path))
    expected = {"free": 5, "locked": 1, "capped": 3, "costly": 3, "default": 2}
    shows(port, {f"queue_startable:{queue}": count for queue, count in expected.items()})
    fleet.worker(2, "-q", "locked")
    fleet.client.set_cap("db", 0)
    shows(port, {"queue_startable:locked": 0, "queue_startable:capped": 0})
    shows(port, {"queue_backlog:locked": 4, "queue_in_flight:locked": 1})


def test_cap_use_and_a_lost_worker_are_counted(fleet):
    fleet.quick_clocks(0.2)
    port = metered_dispatcher(fleet)
    worker = fleet.worker(2)
    path = fleet.folder / "graph.yaml"
    path.write_text("caps: {db: 1}\ndefaults: {run: sleep 60, category: db}\ntasks: {a: {}, b: {}}")
    fleet.client.submit(load(path))
    shows(port, {"limit:cap:db": 1, "limit_used:cap:db": 1, "queue_in_flight:default": 1})
    worker.send_signal(signal.SIGKILL)
    shows(port, {"lost_workers_total": 1, "limit_used:cap:db": 0, "queue_backlog:default": 2})


def test_queue_labels_stay_bounded(fleet):
    port = metered_dispatcher(fleet)
    graph = Graph()
    for number in range(250):
        graph = graph.add_node(f"t{number}", run="true", queue=f"q{number}")
    fleet.client.submit(graph)
    shows(port, {"queue_backlog:,other": 51})
    backlog = [value for name, value in scrape(port).items() if name.startswith("queue_backlog")]
    assert (len(backlog), sum(backlog)) == (201, 250)


def test_an_outage_fails_readiness_but_not_liveness(fleet):
    ports = metered_dispatcher(fleet), free_port()
    fleet.worker(1, "--health-port", ports[1])
    listening(ports[1])

    def statuses(path):
        return [fetch(port, path).status for port in ports]

    assert statuses("/healthz") == statuses("/readyz") == [200, 200]
    fleet.redis.kill()
    assert (statuses("/healthz"), statuses("/readyz")) == ([200, 200], [503, 503])
    assert scrape(ports[0]) == {"server_up": 0}
    fleet.redis.start()
    assert statuses("/readyz") == [200, 200]
    fleet.redis.restart()
    assert [scrape(ports[0])["server_up"] for _ in range(10)] == [1] * 10


def test_a_dispatcher_whose_loop_has_stopped_turning_is_not_healthy(fleet):
    dispatcher, app = Dispatcher(fleet.client.session.server), Flask("probes")
    add_health(app, fleet.client.session, dispatcher.alive)
    assert app.test_client().get("/healthz").status_code == 200
    dispatcher.store.channel.last_call -= 3600
    assert app.test_client().get("/healthz").status_code == 503


@pytest.mark.parametrize("words", [("dispatcher", "--metrics-port"), ("worker", "--health-port")])
def test_a_port_in_use_is_a_plain_error(fleet, words):
    done = fleet.cli(*words, fleet.redis.port)
    assert done.returncode == 2
    assert "Cannot listen on" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_prometheus_scrapes_the_dispatcher(fleet):
    target, port = metered_dispatcher(fleet), free_port()
    text = fetch(target, "/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    fleet.client.submit(Graph().add_node("a", run="true").add_node("b", run="true"))
    job = {"job_name": "j", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (fleet.folder / "prometheus.yml").write_text(json.dumps(config))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def backlog():
        answer = fetch(port, "/api/v1/query?query=dagdispatch_queue_backlog")
        found = json.loads(answer.text)["data"]["result"] if answer and answer.status == 200 else []
        return {each["metric"]["queue"]: each["value"][1] for each in found}

    with subprocess.Popen(command, cwd=fleet.folder) as prometheus:
        try:
            wait_until(lambda: backlog() == {"default": "2"}, timeout=60)
        finally:
            prometheus.kill()
