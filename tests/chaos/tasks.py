"""What the chaos run's tasks do. They leave marks, and hold a file lock for each limit.

A killed attempt leaves no end mark, but the kernel frees its locks. So a lock that cannot be had
proves that another attempt is alive at this moment.
"""

import fcntl
import os
import time
from contextlib import ExitStack
from datetime import date
from pathlib import Path

from dagdispatch import context
from tests.support.marks import mark

SIZES = {"db": 1, "cdn": 1, "slow": 1, "build": 2, "solo": 1, "memory": 4, "disk": 4, "gpu": 1}
OFFER = "--offer", "gpu=a,b", "--offer", "disk=4"
STARTS, PERIOD = 3, 12
FIRST_DAY = date(2001, 1, 1)
MUTEXES = ("db", "cdn", "slow")

SHELL = """
note() { echo "$1 $DAGDISPATCH_RUN_ID $DAGDISPATCH_TASK_ID $2" >> "$MARKS"; }
note start
exec 9> "$MARKS.cdn.0"
flock -n 9 || note overlap cdn
sleep 0.05
note end
"""


def work(seconds=0, holds=None, result=None, fails_first=False, lingers=False, **judged):
    me = context()
    who = f"{me.run_id} {me.task_id}"
    mark("start", who)
    if judged.get("once"):
        mark("once", who)
    if judged.get("rated"):  # Its start lies between its job's fence and now.
        mark("rated", f"{who} {me.fence / 1e6} {time.time()}")
    if "tick" in me.params:
        mark("tick", f"{who} {judged.get('of', '')}@{me.params['tick']}")
    while judged.get("gated") and not os.path.exists(f"{os.environ['MARKS']}.{me.run_id}"):
        time.sleep(0.02)
    if judged.get("placed") and not os.environ.get("DAGDISPATCH_RESOURCE_GPU"):
        mark("overbooked", f"{who} no-device")
    with ExitStack() as locks:
        for name, amount in (holds or {}).items():
            if not _take(locks, name, amount):
                mark("overlap" if name in MUTEXES else "exceeded", f"{who} {name}")
            elif name in MUTEXES:
                mark("fence", f"{who} {name} {me.fence}")
        for name in requests_beyond_the_offer(locks):
            mark("overbooked", f"{who} {name}")
        time.sleep(seconds)
        if lingers:
            Path(f"{os.environ['MARKS']}.holder").write_text(os.environ["MEMBER"])
        while lingers and not os.path.exists(f"{os.environ['MARKS']}.calm"):
            time.sleep(0.05)
        if fails_first and me.attempt == 1:
            raise RuntimeError("the first attempt fails")
    if me.task_id == "publish" and "of" in judged:
        mark("published", f"{judged['of']} {me.params['tick'][:10]}")
    mark("end", who)
    return result


def brisk(**keys):
    """Under this name it is always tiny, and so goes in batches."""
    return work(**keys)


def requests_beyond_the_offer(locks):
    worker = os.environ.get("WORKER")
    for id in filter(None, os.environ.get("DAGDISPATCH_RESOURCE_GPU", "").split(",")):
        if not _take(locks, "gpu", 1, f"{worker}{id}"):
            yield f"gpu-{id}"
    disk = int(os.environ.get("DAGDISPATCH_RESOURCE_DISK", 0))
    if disk and not _take(locks, "disk", disk, worker):
        yield "disk"


def _take(locks, name, amount, of=""):
    """Lock `amount` of a limit's files. One taker at a time, so that a count is of one moment."""
    path = f"{os.environ['MARKS']}.{name}{of}"
    with open(path, "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for unit in range(SIZES[name]):
            file = locks.enter_context(open(f"{path}.{unit}", "w"))  # noqa: SIM115
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            amount -= 1
            if not amount:
                return True
    return False
