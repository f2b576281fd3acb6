"""Bugs to plant in a copy of the package, to show that the judge catches them."""

import shutil

PLANTS = {
    "ignored-dependencies": (
        "engine/run.py",
        "node.group, needs = self.root, task.depends_on",
        "node.group, needs = self.root, ()",
    ),
    "no-cutoff": ("clocks.py", "return 9 * self.heartbeat", "return 900 * self.heartbeat"),
    "early-unlock": (
        "dispatcher/inbox.py",
        "engine.claimed(message.token, message.worker, entry.time + self.lead)",
        "engine.returned(message.token) if entry.time * 1000 % 10 < 2 else None",
    ),
    "no-recovery": ("dispatcher/recovery.py", "if waited > self._clocks.lease:", "if True:"),
    "lost-is-done": (
        "dispatcher/inbox.py",
        "engine.returned(message.token, lost=message.lost)",
        "engine.report(message.token, '', "
        "[(t, 'success', 0, 0, None) for t in engine._runs[run].nodes])",
    ),
    "any-inputs": (
        "engine/jobs.py",
        "(node.attempts + 1, node.whole_basis()) != job.attempts[node.id]",
        "node.attempts + 1 != job.attempts[node.id][0]",
    ),
    "runs-twice": ("dispatcher/replay.py", "if job.once:", "if False:"),
    "forgotten-starts": ("engine/engine.py", "if job.rate and", "if False and"),
    "blind-cache": (
        "caching/keys.py",
        "digest([self.identity, self.parts])",
        "digest([self.identity])",
    ),
    "shared-blobs-go": ("state/lua/release.lua", "if count == '1' then", "if true then"),
    "pins-stay": ("dispatcher/collecting.py", "release_lapsed(storage, self._cursor)", "0"),
    "devices-untold": ("worker/job.py", "variables(task.requests, self.devices or {})", "{}"),
    "new-id-for-a-tick": ("submission/submit.py", "if id_from_key else", "if False else"),
    "jobs-die-with-workers": (
        "state/lua/dismiss.lua",
        "give_back_all(inbox, held, epoch ~= '')",
        "",
    ),
}


def plant(name, sources, folder):
    """Returns a folder to use in place of `sources`."""
    return copy_with(*PLANTS[name], sources, folder)


def copy_with(path, old, new, sources, folder):
    shutil.copytree(sources / "dagdispatch", folder / "dagdispatch")
    file = folder / "dagdispatch" / path
    text = file.read_text()
    assert old in text, f"{path} no longer has {old}"
    file.write_text(text.replace(old, new))
    return folder
