"""The Lua scripts in `lua/`. Each is sent with `lua/common.lua` before it."""

from functools import cache
from hashlib import sha1
from pathlib import Path

_FOLDER = Path(__file__).with_name("lua")


@cache
def source(name: str) -> str:
    return "".join((_FOLDER / f"{part}.lua").read_text("utf-8") for part in ("common", name))


@cache
def sha(name: str) -> str:
    return sha1(source(name).encode(), usedforsecurity=False).hexdigest()


def sources() -> list[str]:
    return [source(path.stem) for path in _FOLDER.glob("*.lua") if path.stem != "common"]
