"""Hosts on a private network, made of Linux namespaces.

The bridge is in a namespace too, so the machine's own network is never touched. A namespace ends
with its last process, which leaves nothing to remove.
"""

import os
import signal
import subprocess
from contextlib import suppress

from tests.deploy.tools import PATH, lacking, output, tool

_HOLD = ("sh", "-c", "echo ready; exec cat")
_AS_ROOT = ("--user", "--map-root-user")


def _entering(holder):
    spaces = ("--user", "--preserve-credentials", "--net", "--mount")
    return ["nsenter", "--target", str(holder.pid), *spaces]


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.names = folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self._holders = []
        self._logs = {}
        tool("ip")
        if subprocess.run([tool("unshare"), *_AS_ROOT, "--net", "true"]).returncode:
            lacking("this machine allows no user and network namespaces")
        self._switch = self._hold("unshare", *_AS_ROOT, "--net", "--mount")
        self._set_up(self._switch, "ip link add name hub type bridge; ip link set dev hub up")

    def host(self, name):
        """A new host, which the others know by `name`."""
        holder = self._hold(*_entering(self._switch), "unshare", "--net", "--mount")
        number = len(self._holders)
        self._set_up(
            self._switch,
            f"ip link add name port{number} type veth peer name eth0 netns {holder.pid};"
            f"ip link set dev port{number} master hub up",
        )
        self._set_up(
            holder,
            f"ip address add 10.0.0.{number}/24 dev eth0; ip link set dev eth0 up;"
            f"ip link set dev lo up; mount --bind '{self.names}' /etc/hosts",
        )
        with self.names.open("a") as names:
            names.write(f"10.0.0.{number} {name}\n")
        return Host(self, name, holder)

    def spawn(self, name, command):
        log = self.folder / f"{name}-{len(self._logs)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
        self._logs[process] = log
        return process

    def close(self):
        for process, log in self._logs.items():
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {log.name}\n{log.read_text(errors='replace')}")
        for holder in self._holders:
            holder.communicate()

    def _hold(self, *command):
        """A process that keeps new namespaces alive until its input is closed."""
        holder = subprocess.Popen([*command, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        if holder.stdout.readline() != b"ready\n":
            lacking("this machine allows no network and mount namespaces")
        return holder

    def _set_up(self, holder, script):
        output(*_entering(holder), "sh", "-ec", script, env={"PATH": PATH})


class Host:
    """Its commands run in `cwd`, with nothing in their environment but `env`."""

    def __init__(self, network, name, holder):
        self.name = name
        self.cwd = network.folder
        self.env = {"PATH": PATH, "TMPDIR": network.folder}
        self._network = network
        self._holder = holder

    def start(self, *words):
        return self._network.spawn(self.name, self._command(words))

    def output(self, *words):
        return output(*self._command(words))

    def succeeds(self, *words):
        return subprocess.run(self._command(words), capture_output=True).returncode == 0

    def _command(self, words):
        variables = [f"{name}={value}" for name, value in self.env.items()]
        inside = ["env", "-i", f"--chdir={self.cwd}", *variables, *map(str, words)]
        return [*_entering(self._holder), *inside]
