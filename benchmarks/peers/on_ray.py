"""Ray core: one remote call a task, with its dependencies' references as arguments.

Ray picks its own ports and looks beyond loopback, so this runs itself again in a network
namespace that has nothing else. That needs `unshare` and `ip`.
"""

import importlib
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import work
from benchmarks.shapes import Shape, sinks
from benchmarks.timing import serve, timer


def isolate() -> None:
    if os.environ.get("BENCH_ISOLATED"):
        assert not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex())
        return
    os.environ["BENCH_ISOLATED"] = "1"
    setup = (
        'ip link set lo up && echo 7100 7199 > /proc/sys/net/ipv4/ip_local_port_range && exec "$@"'
    )
    again = [sys.executable, *sys.orig_argv[1:]]
    os.execvp("unshare", ["unshare", "-rn", "sh", "-c", setup, "sh", *again])


def main(slots: int, folder: Path) -> None:
    # Without this file Ray asks cloud metadata servers, even with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(folder),
        PYTHONPATH=os.getcwd(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or 127.0.0.1 becomes the routable address.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    )
    import ray  # It reads the environment when imported.

    ray.init(
        address="local",
        num_cpus=slots,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
        object_store_memory=256 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )
    remote = ray.remote(work.task).remote

    def execute(shape: Shape, log: Path, sleep_ms: float) -> None:
        made: dict[str, object] = {}
        for name, parents in shape.items():
            made[name] = remote(name, str(log), sleep_ms, *(made[parent] for parent in parents))
        ray.get([made[name] for name in sinks(shape)], timeout=120)

    try:
        plain = timer(execute, folder, slots)
        serve(lambda c: _ship(ray, folder, c.n) if c.shape == "working_dir" else plain(c))
    finally:
        ray.shutdown()


def _edited_value() -> int:
    return int(importlib.import_module("edited").value())


def _ship(ray: Any, folder: Path, number: int) -> float:
    """As `ray.init` uploads a job's folder, but on a cluster that is up already."""
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    project = folder / "project" if number else work.make_project(folder / "project")
    work.edit_project(project, number)
    began = time.perf_counter()
    environment = upload_working_dir_if_needed(
        {"working_dir": str(project)}, include_gitignore=True, scratch_dir=str(folder)
    )
    assert ray.get(ray.remote(_edited_value).options(runtime_env=environment).remote()) == number
    return time.perf_counter() - began


if __name__ == "__main__":
    isolate()
    with tempfile.TemporaryDirectory(prefix="bench") as scratch:
        main(int(sys.argv[1]), Path(scratch))
