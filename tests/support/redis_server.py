"""A real server for a test, on a loopback port."""

import os
import socket
import subprocess

import redis

from dagdispatch.local.program import server_program
from tests.support.waiting import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, *options):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.options = options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder, "--save", ""]
        command = [server_program(), *settings, "--appendonly", "yes", *self.options]
        self.process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
        wait_until(self._answers, what="the server to start")

    def client(self, **options):
        return redis.Redis.from_url(self.url, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def checkpoint(self):
        """How long the append-only file is now. Redis puts off writing it while a sync is slow."""
        client = self.client()
        wait_until(lambda: not client.info("persistence")["aof_buffer_length"])
        return self._file().stat().st_size

    def roll_back(self, checkpoint):
        """Restart without what was written since, as after a power cut."""
        self.kill()
        os.truncate(self._file(), checkpoint)
        self.start()

    def _file(self):
        (file,) = self.folder.glob("appendonlydir/*.incr.aof")
        return file

    def restart(self):
        self.kill()
        self.start()

    def _answers(self):
        assert self.process.poll() is None, "the server exited"
        try:
            with self.client() as client:
                return client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
