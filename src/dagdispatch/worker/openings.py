"""Which files of a slot's folder an attempt opens, as the kernel tells it."""

import os
import sys
from collections.abc import Iterable
from posixpath import join
from typing import Final

from dagdispatch.storage.trees import BYTECODE
from dagdispatch.watch import Watch

CAN_TELL: Final = sys.platform == "linux"
_OPENED, _OVERFLOW, _OF_A_FOLDER = 0x20, 0x4000, 0x40000000


class Openings:
    def __init__(self) -> None:
        self._watch: Watch | None = None
        self._folders: dict[int, str] = {}

    def begin(self, root: str, folders: Iterable[str]) -> None:
        if not (self._watch and self._watch.works):
            self.close()
            self._watch = Watch()
        watched = [*folders]
        compiled = [join(folder, BYTECODE) for folder in watched]
        watched += (folder for folder in compiled if os.path.isdir(join(root, folder)))
        self._folders = {self._watch.add(join(root, each), _OPENED): each for each in watched}
        self._watch.events()

    def since(self) -> set[str] | None:
        """The files that were opened since `begin`, or None if the kernel has lost count.

        Opening Python's bytecode counts as opening its source.
        """
        if not (self._watch and self._watch.works):
            return None
        opened = set[str]()
        for number, what, name in self._watch.events():
            if what & _OVERFLOW:
                return None
            if what & _OPENED and not what & _OF_A_FOLDER and number in self._folders:
                above, last = os.path.split(self._folders[number])
                source = f"{name.partition('.')[0]}.py"
                opened.add(join(above, source) if last == BYTECODE else join(above, last, name))
        return opened

    def close(self) -> None:
        if self._watch:
            self._watch.close()
