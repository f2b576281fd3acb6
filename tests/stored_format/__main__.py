"""Write the snapshot of a new stored format: `python -m tests.stored_format`.

A snapshot that has been released is never made again. Later releases must open it as it is.
"""

import json
import re
import socket
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from dagdispatch import Graph, load
from dagdispatch.state.keys import FORMAT
from tests.stored_format import dump
from tests.support.fleet import Fleet
from tests.support.waiting import wait_until

# Only the shell and the standard library, so that the tasks run whatever becomes of this project.
GRAPHS = {
    "child": "[{id: a, call: 'builtins:abs', args: [-7]}]",
    "succeeded": """
        params: {who: world}
        tasks:
          list: {call: 'json:loads', args: ['[-1, -2]']}
          each: {call: 'builtins:abs', args: ['${{ item }}'], forEach: list, dependsOn: list}
          grid: {call: 'builtins:str', args: ['${{ matrix.n }}'], matrix: {n: [1, 2]}}
          greet: {run: 'echo "héllo $DAGDISPATCH_PARAM_WHO"'}
          never: {run: 'false', when: '${{ params.who }} == nobody'}
    """,
    "failed": """
        tasks:
          flaky: {run: 'echo $DAGDISPATCH_ATTEMPT; test -e open', retries: 1, retryDelay: 0.01}
          after: {run: 'true', dependsOn: flaky}
    """,
    "running": """
        caps: {db: 2}
        budgets: {gb: 4}
        tasks:
          list: {call: 'json:loads', args: ['[1, 2]']}
          each:
            run: 'echo waiting; until [ -e open ]; do sleep 0.05; done; echo $DAGDISPATCH_ITEM > "$DAGDISPATCH_OUTPUT"'
            forEach: list
            dependsOn: list
            mutex: door
            category: db
            resources: {gb: 1}
          sum: {call: 'builtins:sum', args: ['${{ results.each }}'], dependsOn: each}
          sub: {graph: child.yaml, dependsOn: each}
          gate: {external: true}
          tidy: {run: 'true', finally: true}
    """,
    "shipped": """
        ship: [child.yaml]
        tasks:
          make: {run: 'cp child.yaml made; yes | head -n 200000 || true', requests: {cpu: 1}}
          large: {call: 'operator:mul', args: [x, 2000000]}
          day: {call: 'datetime:date', args: [2001, 2, 3]}
          use: {run: 'cmp child.yaml made; test $DAGDISPATCH_ATTEMPT = 2', dependsOn: [make, day]}
          tell: {call: 'builtins:repr', args: ['${{ results.day }}'], dependsOn: use}
    """,
    "yearly": "[{id: a, run: 'test -e open', poll: 0.1, timeout: 1d}, {id: b, dependsOn: a, inOrder: true}]",
    "queued": "[{id: a, run: 'true', queue: other}]",
    "paused": "[{id: a, run: 'true', mutex: door}]",
    "submitted": "[{id: a, run: 'true'}]",
}


def _fill(fleet):
    """Leave the server as a power cut would."""
    client, runs = fleet.start().client, {}
    for name, text in GRAPHS.items():
        (fleet.folder / f"{name}.yaml").write_text(text, encoding="utf-8")

    def submit(name):
        runs[name] = client.submit(load(fleet.folder / f"{name}.yaml"), key=name)
        return runs[name]

    client.set_cap("db", 1)
    submit("succeeded").wait(60)
    submit("failed").wait(60)
    submit("shipped").wait(60)
    with chdir(fleet.folder):  # In a repository, its remote would be part of the key.
        client.submit(Graph(name="cached").add_node("a", run="true", cache={"outputs": []})).wait(
            60
        )
    client.schedules.add(load(fleet.folder / "yearly.yaml"), "@yearly")
    client.schedules.pause("yearly")
    client.schedules.add(Graph(name="follower").add_node("a", delay=0.1), after="yearly")
    client.backfill("yearly", "2001-01-01", "2003-01-01", max_runs=2)
    wait_until(lambda: client.schedules.get("yearly").backfills[0].started == 2)
    wait_until(lambda: client.history("yearly", since="2002-01-01").ticks[-1].run)
    wait_until(lambda: client.run("yearly@2002").task("a").notes.due)
    running = submit("running")
    wait_until(lambda: client.locks() and running.logs("each[0]"))
    submit("paused").pause()
    fleet.worker(1, "-q", "other").kill()
    queued = submit("queued")
    wait_until(lambda: queued.status().counts["queued"])
    for process in fleet.processes:
        process.kill()
        process.wait()
    submit("submitted")
    client.schedules.add(Graph(name="tick").add_node("a", run="true"), "* * * * * *")
    return {name: run.id for name, run in runs.items()}


def main():
    path = Path(__file__).with_name(f"format-{FORMAT}.json")
    if path.exists():
        raise SystemExit(f"{path} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder).resolve())
        try:
            runs = _fill(fleet)
            keys = dump.read(fleet.redis.client(**dump.AS_TEXT))
        finally:
            fleet.close()
    text = json.dumps({"taken": int(time.time()), "runs": runs, "keys": keys}, indent=1)
    text = text.replace(str(fleet.folder), "/graphs")
    path.write_text(re.sub(rf"\b{re.escape(socket.gethostname())}\b", "somewhere", text) + "\n")


main()
