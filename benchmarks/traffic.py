"""Small runs that, between them, use every feature and end in every way."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from dagdispatch import Graph, RunHandle, load
from tests.support.fleet import Fleet
from tests.support.islands import write
from tests.support.waiting import wait_until


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


@contextmanager
def webhook() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), _Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def _end(run: RunHandle, expected: str) -> RunHandle:
    if (state := run.wait(120).state) != expected:
        raise SystemExit(f"run {run.id} ended as {state}, not as {expected}")
    return run


class Traffic:
    """Limits' names and shipped files differ from run to run, so whatever is kept of them grows."""

    def __init__(self, fleet: Fleet, hook: str) -> None:
        self._fleet, self._client, self._hook = fleet, fleet.client, hook
        self.kinds = (
            *(self.pipeline, self.retried, self.cancelled, self.approved, self.broken),
            *(self.shipped, self.waiting),
        )
        (fleet.folder / "child.yaml").write_text("[{id: a, run: 'true'}, {id: b, needs: a}]")
        self._client.set_cap("shared", 2)
        self._client.schedules.add(Graph(name="tick").add_node("a", run="true"), "* * * * *")

    def _graph(self, n: int, tasks: dict[str, Any], **top: Any) -> Graph:
        file = self._fleet.folder / "graph.json"
        file.write_text(json.dumps({"name": f"soak{n % len(self.kinds)}", "tasks": tasks, **top}))
        return load(file)

    def pipeline(self, n: int) -> RunHandle:
        tasks = {
            "list": {"call": "json:loads", "args": [json.dumps([*range(20)])]},
            "each": {"call": "builtins:abs", "args": [1], "forEach": "list", "needs": "list"},
            "grid": {"call": "os:getpid", "matrix": {"x": [1, 2]}, "category": f"c{n}"},
            "file": {"run": 'seq 500 | tee "$DAGDISPATCH_RUN_DIR/f"', "mutex": f"m{n}"},
            "rq": {"run": "true", "queue": "stock", "category": "shared"},
            "child": {"graph": "child.yaml", "needs": "file"},
            "heavy": {"call": "os:getpid", "resources": {f"b{n}": 1}, "needs": "each"},
            "never": {"run": "false", "when": "${{ params.flag }}"},
            "last": {"run": "true", "finally": True},
        }
        limits = {"caps": {f"c{n}": 1}, "rates": {f"c{n}": "20/s"}, "budgets": {f"b{n}": 2}}
        graph = self._graph(n, tasks, params={"flag": False}, webhook=self._hook, **limits)
        _end(self._client.submit(Graph(name="cached").add_node("a", run=":", cache={})), "success")
        return _end(self._client.submit(graph, key=f"key{n}"), "success")

    def retried(self, n: int) -> RunHandle:
        flaky = {"run": 'test "$DAGDISPATCH_ATTEMPT" -gt 2', "retries": 1, "retryDelay": 0.05}
        graph = self._graph(n, {"flaky": flaky, "after": {"run": "true", "needs": "flaky"}})
        run = _end(self._client.submit(graph), "failed")
        run.retry()
        _end(run, "success")
        return _end(self._client.submit(graph, resume=run.id), "success")

    def cancelled(self, n: int) -> RunHandle:
        tasks = {
            "long": {"run": "(setsid sleep 600 &); sleep 600", "mutex": f"m{n}"},
            "unserved": {"run": "true", "queue": f"nobody{n % 3}"},
        }
        run = self._client.submit(self._graph(n, tasks))
        wait_until(lambda: run.status().counts["running"])
        run.why("unserved")
        run.pause()
        run.resume()
        run.cancel()
        return _end(run, "cancelled")

    def approved(self, n: int) -> RunHandle:
        tasks = {"gate": {"external": True}, "ship": {"run": "sleep 600 &", "needs": "gate"}}
        run = self._client.submit(self._graph(n, tasks))
        [claim] = wait_until(lambda: run.claim(lease=60))
        run.mark("gate", "success", {"by": n}, token=claim.token)
        return _end(run, "success")

    def broken(self, n: int) -> RunHandle:
        tasks = {
            "slow": {"run": "sleep 600", "timeout": 0.1},
            "crash": {"call": "os:_exit", "args": [1]},
            "raise": {"call": "json:loads", "args": ["{"], "allowFailure": True},
            "litter": {"call": "os:system", "args": ["sleep 600 &"]},
            "blocked": {"run": "true", "needs": "crash"},
        }
        return _end(self._client.submit(self._graph(n, tasks, webhook=self._hook)), "failed")

    def shipped(self, n: int) -> RunHandle:
        tasks = {
            "make": {"run": "cat seed > made; seq 100000; echo $DAGDISPATCH_RUN_ID"},
            "large": {"call": "os:urandom", "args": [2_000_000]},
            "read": {"call": "builtins:len", "args": ["${{ results.large }}"], "needs": "large"},
            "each": {"run": "cat $DAGDISPATCH_ITEM", "forEach": {"glob": "*.txt"}},
            "copy": {"run": "cp a.txt b", "cache": {"inputs": ["a.txt"], "outputs": ["b"]}},
            "rq": {"run": "cmp seed made", "queue": "stock", "needs": "make"},
        }
        files = {
            "seed": os.urandom(200_000),
            "a.txt": "a",
            "graph.json": json.dumps({"tasks": tasks}),
        }
        folder = write(self._fleet.folder / "project", files)
        return _end(self._client.submit(load(folder / "graph.json"), ship=True), "success")

    def waiting(self, n: int) -> RunHandle:
        asked = (
            '[ -e "$DAGDISPATCH_RUN_DIR/asked" ] || { touch "$DAGDISPATCH_RUN_DIR/asked"; false; }'
        )
        tasks = {
            "poll": {"run": asked, "poll": 0.1, "timeout": 60},
            "later": {"run": "true", "delay": 0.1},
            "placed": {"call": "os:getpid", "requests": {"cpu": 1, "memory": "10Mi"}},
        }
        graph = self._graph(n, tasks, deadline=0.05, webhook=self._hook)
        return _end(self._client.submit(graph), "success")
