"""On which disks the tasks of a run that is not shipped have left files in its folder."""

from collections.abc import Sequence

from dagdispatch.state.channel import Channel, script
from dagdispatch.state.keys import Keys


def note_files(channel: Channel, keys: Keys, run: str, disk: str, task: str) -> None:
    own = keys.run(run)
    channel.call(script("left_files", [own.meta, own.disks], f"{disk} {task}"))


def left_elsewhere(channel: Channel, keys: Keys, runs: Sequence[str], disk: str) -> set[str]:
    """The tasks of these runs that have left files on other disks, and none on this one."""

    def between(*ranges: tuple[str, str]) -> set[str]:
        reads = (("ZRANGEBYLEX", keys.run(run).disks, *ends) for run in runs for ends in ranges)
        return {each.decode().partition(" ")[2] for found in channel.call(*reads) for each in found}

    others = between(("-", f"({disk} "), (f"[{disk}!", "+"))
    return others and others - between((f"[{disk} ", f"({disk}!"))
