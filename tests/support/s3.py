"""A real S3 server for a test: SeaweedFS, on loopback ports."""

import json
import subprocess
from contextlib import suppress

from obstore.store import S3Store

from tests.deploy.tools import tool
from tests.support.redis_server import free_port
from tests.support.waiting import wait_until

KEY, SECRET = "tester", "not-a-real-secret"


class S3Server:
    def __init__(self, folder):
        weed = tool("weed")
        identity = {
            "name": KEY,
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{grpc}": free_port() for part in parts for grpc in ("", ".grpc")}
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 20,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
        }
        self.port = ports["s3.port"]
        self.env = self.env_for(self.port)
        with (folder / "log").open("wb") as log:
            words = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
        wait_until(self._takes_a_write, 60, "the S3 server to start")

    @staticmethod
    def env_for(port):
        """With keys, so that no client looks for any elsewhere."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }

    def close(self):
        self.process.kill()
        self.process.wait()

    def _takes_a_write(self):
        """That also makes the bucket."""
        assert self.process.poll() is None, "the S3 server exited"
        store = S3Store(
            "bucket",
            config={name.lower(): value for name, value in self.env.items()},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        with suppress(Exception):
            return store.put("probe", b"x")
        return None
