"""The Kubernetes, systemd and Prometheus files, under their own tools."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from dagdispatch.cli import main
from tests.deploy.tools import output, tool
from tests.support.fleet import ROOT

DEPLOY = ROOT / "deploy"
UNITS = sorted((DEPLOY / "systemd").iterdir())


@pytest.fixture(scope="module")
def objects():
    """By kind, then by name."""
    found = {}
    for each in yaml.safe_load_all(output("kubectl", "kustomize", DEPLOY / "kubernetes")):
        found.setdefault(each["kind"], {})[each["metadata"]["name"]] = each
    return found


def container(deployment):
    [only] = deployment["spec"]["template"]["spec"]["containers"]
    return only


def options(words):
    """What the real command line makes of `words`. It raises on an unknown option."""
    _, name, *rest = words
    command = main.get_command(None, name)
    return command.make_parser(command.context_class(command)).parse_args(rest)[0]


def test_every_pod_listens_where_it_is_probed(objects):
    assert objects["Deployment"]["dispatcher"]["spec"]["replicas"] == 2
    for deployment in objects["Deployment"].values():
        pod = container(deployment)
        given = options(pod["args"])
        ports = {port["name"]: port["containerPort"] for port in pod["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert ports[pod[probe]["httpGet"]["port"]] == int(given["port"])
        assert given["host"] == "0.0.0.0"
        assert "DAGDISPATCH_REDIS_URL" in [variable["name"] for variable in pod["env"]]


@pytest.mark.parametrize("pool", ["pool-default", "pool-reports"])
def test_a_pool_scales_from_zero_on_its_own_backlog_and_running_tasks(objects, pool, tmp_path):
    scaler = objects["ScaledObject"][pool]["spec"]
    source, _ = container(objects["Deployment"][scaler["scaleTargetRef"]["name"]])["envFrom"]
    settings = objects["ConfigMap"][source["configMapRef"]["name"]]["data"]
    trigger = scaler["triggers"][0]["metadata"]
    assert (scaler["minReplicaCount"], trigger["ignoreNullValues"]) == (0, "false")
    assert trigger["threshold"] == settings["DAGDISPATCH_WORKER_SLOTS"]

    # Minute by minute: the queue is unknown; it has work; all of that waits; none; Redis is away.
    queue = f'queue="{settings["DAGDISPATCH_WORKER_QUEUES"]}"'
    scraped = [
        ("server_up", "", "1 1 1 1 0"),
        ("queue_backlog", queue, "_ 50 50 0 stale"),
        ("queue_startable", queue, "_ 5 0 0 stale"),
        ("queue_in_flight", queue, "_ 2 0 0 stale"),
        ("queue_startable", 'queue="other"', "99 99 99 99 stale"),
        ("queue_in_flight", 'queue="other"', "99 99 99 99 stale"),
    ]
    series = [
        {"series": f'dagdispatch_{name}{{namespace="dagdispatch",pod="{pod}",{more}}}', "values": v}
        for name, more, v in scraped
        for pod in "ab"
    ]
    checks = [
        {"expr": trigger["query"], "eval_time": f"{minute}m", "exp_samples": samples}
        for minute, samples in enumerate([*([{"value": n}] for n in (0, 7, 1, 0)), []])
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in output("promtool", "test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)
def test_systemd_accepts_the_unit_and_dagdispatch_its_command(unit, tmp_path):
    text = unit.read_text()
    words = shlex.split(re.search(r"^ExecStart=(.*)$", text, re.MULTILINE)[1])
    options(words)
    installed = tmp_path / unit.name.replace("@", "@reports")
    installed.write_text(text.replace(words[0], tool("dagdispatch")))
    command = [tool("systemd-analyze"), "verify", "--recursive-errors=no", installed]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and installed.name not in done.stderr, done.stderr


def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in output("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml")


def test_each_alert_has_a_test_and_advice():
    def alerts(path):
        return set(re.findall(r"Dagdispatch[A-Z]\w+", path.read_text()))

    rules = alerts(DEPLOY / "prometheus/alerts.yml")
    assert rules == alerts(DEPLOY / "prometheus/alerts.test.yml")
    assert rules == alerts(ROOT / "docs/operations.md")


def test_no_unit_changes_the_owner_of_the_shared_folder():
    units = [*Path(__file__).parents[2].glob("deploy/systemd/*.service")]
    assert units and not any("StateDirectory" in unit.read_text() for unit in units)
