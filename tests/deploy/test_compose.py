import json
import os
import re
import subprocess

import pytest

from tests.deploy.tools import output, tool
from tests.support.fleet import ROOT
from tests.support.waiting import wait_until

SECRETS = {"REDIS_PASSWORD": "0f1e2d3c4b5a6978", "DASHBOARD_TOKEN": "8796a5b4c3d2e1f0" * 3}
CONFIG = ("--env-file", os.devnull, "-f", ROOT / "docker-compose.yml", "config", "--format", "json")
FETCH = (
    "python",
    "-c",
    "import sys; from urllib.request import Request, urlopen; _, url, token = sys.argv;"
    "print(urlopen(Request(url, headers={'Authorization': f'Bearer {token}'})).read().decode())",
)


@pytest.fixture(scope="module")
def services():
    return json.loads(output("docker-compose", *CONFIG, env=SECRETS))["services"]


def instructions(build, name):
    """The arguments of each `name` instruction that goes into a service's image."""
    text = (ROOT / build["dockerfile"]).read_text()
    stages = re.findall(r"^FROM (\S+) AS (\S+)$(.*?)(?=^FROM |\Z)", text, re.MULTILINE | re.DOTALL)
    wanted, found = build["target"], []
    for parent, stage, body in reversed(stages):
        if stage == wanted:
            wanted, found = parent, re.findall(rf"^{name} (.*)$", body, re.MULTILINE) + found
    return found


def start(network, name, service):
    """What a container engine would do, with this machine's programs in place of the image's."""
    host = network.host(name)
    volumes = {
        each["target"]: network.folder / each["source"] for each in service.get("volumes", ())
    }
    for folder in volumes.values():
        folder.mkdir(exist_ok=True)
    if build := service.get("build"):
        [workdir] = instructions(build, "WORKDIR")
        host.output("mount", "-t", "tmpfs", "image", "/srv")
        host.output("mkdir", workdir, *volumes)
        for copied in instructions(build, "COPY"):
            host.output("cp", *(ROOT / path for path in copied.split()[:-1]), workdir)
        for target, folder in volumes.items():
            host.output("mount", "--bind", folder, target)
        host.cwd = workdir
    else:
        host.cwd = volumes["/data"]  # Where Redis's image starts.
    host.env |= service["environment"]
    host.process = host.start(*service["command"])
    host.check = service["healthcheck"]["test"][1:]
    return host


def await_health(host):
    def healthy():
        assert host.process.poll() is None, f"{host.name} exited"
        return host.succeeds(*host.check)

    wait_until(healthy, timeout=90, what=f"{host.name} to be healthy")


@pytest.mark.parametrize("secret", SECRETS)
def test_there_is_no_default_secret(secret):
    others = {name: value for name, value in SECRETS.items() if name != secret}
    done = subprocess.run([tool("docker-compose"), *CONFIG], env=others, capture_output=True)
    assert done.returncode and secret.encode() in done.stderr


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_nothing_keeps_a_pool_from_scaling(services):
    for pool in ("worker", "reports"):
        assert services[pool].keys().isdisjoint({"ports", "container_name"})


def test_every_image_ends_as_a_user_under_an_init_process(services):
    for name in services.keys() - {"redis"}:
        build = services[name]["build"]
        assert int(instructions(build, "USER")[-1]) > 0
        assert json.loads(instructions(build, "ENTRYPOINT")[-1])[0] == "tini"


def test_the_files_own_commands_run_the_example_and_keep_it(services, network):
    tool("redis-server")
    redis = start(network, "redis", services["redis"])
    await_health(redis)
    names = [*services.keys() - {"redis"}, "worker"]  # As with `--scale worker=2`.
    hosts = [start(network, name, services[name]) for name in names]
    for host in hosts:
        await_health(host)
    worker = hosts[-1]

    run = json.loads(worker.output("dagdispatch", "submit", "example.yaml", "--json"))
    assert (run["state"], run["counts"]["success"]) == ("success", 4)
    assert "NOAUTH" in worker.output("redis-cli", "-h", "redis", "ping")
    assert "noeviction" in redis.output("redis-cli", "config", "get", "maxmemory-policy")
    assert not worker.succeeds(*FETCH, "http://dashboard:8080/metrics", "wrong")
    worker.output(*FETCH, "http://dashboard:8080/metrics", SECRETS["DASHBOARD_TOKEN"])
    metrics = worker.output(*FETCH, "http://dispatcher:8080/metrics", "")
    assert 'dagdispatch_queue_slots{queue="default"} 8.0' in metrics
    assert 'dagdispatch_queue_slots{queue="reports"} 2.0' in metrics
    watched = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    for metric in set(re.findall(r"dagdispatch_\w+", watched)):
        assert f"# TYPE {metric} " in metrics

    for host in hosts:
        host.process.terminate()
    assert [host.process.wait(60) for host in hosts] == [0] * len(hosts)
    redis.process.kill()
    redis.process.wait()
    redis.process = redis.start(*services["redis"]["command"])
    await_health(redis)
    page = worker.output("dagdispatch", "logs", "show")
    assert "hello, world" in page and "Made by the reports pool" in page
