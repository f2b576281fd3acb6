"""Packing what a task gave back, and loading what it reads of others' results."""

import json
import os
import pickle
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Final

from dagdispatch.errors import StorageError
from dagdispatch.model.expansion import MAX_ITEMS
from dagdispatch.model.results import MAX_INLINE, MAX_RESULT, Packed, inline_json, json_form
from dagdispatch.phrases import amount_of_bytes
from dagdispatch.state.messages import Site
from dagdispatch.storage.trees import RUN_DIR, SLOTS_FOLDER
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.paths import USUAL
from dagdispatch.worker.relay import Requests

_INLINE_PICKLE: Final = 64 << 10
_A_SLOTS_PATH: Final = re.compile(SLOTS_FOLDER.encode())
"""What to look for in a pickle. A `Path` is pickled a name at a time, so it is one name."""
_SCALARS: Final = frozenset({str, int, float, bool, type(None)})
_encode: Final = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=json_form
).encode

Send = Callable[[bytes | memoryview], None]


def as_json(value: Any) -> bytes:
    """Raises TypeError, ValueError or RecursionError. A lone surrogate becomes its JSON escape."""
    return _encode(value).encode(errors="backslashreplace")


def _is_json(value: Any) -> bool:
    """Whether a value that has a JSON form comes back from that as itself."""
    level = [value]
    while containers := [] if _SCALARS.issuperset(map(type, level)) else level:
        level = []
        for each in containers:
            if type(each) is list:
                level += each
            elif type(each) is dict and {str}.issuperset(map(type, each)):
                level += each.values()
            elif type(each) not in _SCALARS:
                return False
    return True


def _shape(value: Any) -> Any:
    """What its JSON form does not say of a value."""
    if (kind := type(value)) in _SCALARS:
        return None
    if is_dataclass(value):
        named = {each.name: getattr(value, each.name) for each in fields(value)}
        value = named | getattr(value, "__dict__", {})
        if len(value) > len(named):
            return kind, repr(value)
    parts = value if isinstance(value, list | tuple) else ()
    inner = [*map(_shape, (*value, *value.values()) if isinstance(value, dict) else parts)]
    return kind, getattr(value, "tzinfo", None), *(inner[:1] if len({*inner}) == 1 else inner)


def _shape_of_items(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) <= MAX_ITEMS:
        with suppress(TypeError, RecursionError):
            if len(shapes := {*map(_shape, value)}) == 1:
                return sha256(ascii(shapes).encode()).hexdigest()[:16]
    return None


def too_large() -> TaskError:
    return TaskError(
        f"its result is larger than {amount_of_bytes(MAX_RESULT)}; write it to a file in the run's "
        "folder ($DAGDISPATCH_RUN_DIR) and give the path as the result"
    )


class _TooLongError(Exception):
    pass


class _Sink:
    """A file for `pickle` that counts what passes, and looks for a path in it."""

    def __init__(self, send: Send, most: int, sought: re.Pattern[bytes] | None) -> None:
        self.size = 0
        self.found = False
        self._send, self._most, self._sought = send, most, sought

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.size += len(view)
        if self.size > self._most:
            raise _TooLongError
        self.found = self.found or bool(self._sought and self._sought.search(view))
        if view:
            self._send(view)


class Results:
    """Packs and loads the results of one job.

    A result may hold the path of the slot's folder, which may differ between slots.
    """

    def __init__(self, requests: Requests, run: str, site: Site | None) -> None:
        self._requests = requests
        self._run = run
        self._paths = site.paths if site else ()

    def localized(self, text: bytes) -> bytes:
        if not self._paths or self._paths[0] == USUAL:
            return text
        return text.replace(f"{USUAL}/".encode(), os.fsencode(f"{self._paths[0]}/"))

    def pack(self, value: Any) -> str:
        """The result's stored text."""
        text, lack = None, ""
        try:
            text = as_json(value)
        except (TypeError, ValueError, RecursionError) as error:
            lack = f", and is not JSON: {error}"
        pickled: dict[str, Any] = {}
        if text is None or not _is_json(value):
            try:
                pickled = self._pickled(value)
            except (TaskError, StorageError):
                raise
            except Exception as error:
                if text is None:
                    raise TaskError(f"its result cannot be pickled ({error}){lack}") from None
        if text is not None and len(text) > MAX_RESULT:
            if not pickled:
                raise too_large()
            text = None
        for path in self._paths:
            text = text and text.replace(os.fsencode(f"{path}/"), f"{USUAL}/".encode())
        if text is None:
            return Packed(type(value).__name__, **pickled).text
        if pickled:
            pickled["shape"] = _shape_of_items(value)
        if len(text) > MAX_INLINE:
            form: dict[str, Any] = {
                "json_in": self._requests.put(self._run, lambda send: send(text))
            }
        elif pickled:
            form = {"json": text.decode()}
        else:
            return text.decode()
        return Packed(type(value).__name__, **{**pickled, **form, "size": len(text)}).text

    def load(self, packed: Packed, *, unpickle: bool, hands_back: bool) -> Any:
        """With `hands_back`, it soon raises `OutOfReachError` if storage is out of reach."""
        if unpickle and packed.pickle:
            return pickle.loads(b64decode(packed.pickle))
        if unpickle and packed.pickle_in:
            with self._requests.get(packed.pickle_in, hands_back=hands_back) as stream:
                return pickle.load(stream)
        if not packed.json_in:
            return inline_json(packed)
        with self._requests.get(packed.json_in, hands_back=hands_back) as stream:
            return json.loads(self.localized(stream.read()))

    def _pickled(self, value: Any) -> dict[str, Any]:
        """The fields of a `Packed`."""
        sinks: list[_Sink] = []

        def dump(send: Send, most: int = MAX_RESULT) -> None:
            sinks.append(_Sink(send, most, _A_SLOTS_PATH if self._paths else None))
            pickle.dump(value, sinks[-1], pickle.HIGHEST_PROTOCOL)

        form, small = {}, bytearray()
        with suppress(_TooLongError):
            dump(small.extend, _INLINE_PICKLE)
            form = {"pickle": b64encode(small).decode()}
        try:
            form = form or {"pickle_in": self._requests.put(self._run, dump)}
        except _TooLongError:
            raise too_large() from None
        if sinks[-1].found:
            self._mention_paths()
        return {"size": sinks[-1].size, **form}

    def _mention_paths(self) -> None:
        """Write the slot's paths into a file, so that later tasks run at those paths too.

        That is for a pickle that holds them, since a pickle cannot be rewritten.
        """
        text = os.fsencode("\n".join(self._paths))
        Path(self._paths[0], RUN_DIR, f".path-{sha256(text).hexdigest()[:8]}").write_bytes(text)
