"""A call that tells what it finds on its event loop, and then leaves a timer and a task there."""

import asyncio


async def leave():
    loop = asyncio.get_running_loop()
    found = [sum(not each.cancelled() for each in loop._scheduled), len(asyncio.all_tasks())]
    loop.call_later(600, print, "timer")
    task = asyncio.ensure_future(asyncio.sleep(600))
    task.add_done_callback(lambda _: print("cancelled" if task.cancelled() else "task"))
    return found
