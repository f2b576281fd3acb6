"""Scripts with which a shell would only start one program, so that none is needed."""

import os
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache
from typing import Final

_WORD: Final = r"""(?:[\w./:,+@%=-]|'[^']*'|"[^"$`\\!]*")++"""
_PLAIN: Final = re.compile(rf"([\w./+-]+)((?:[ \t]+{_WORD})*+)[ \t\n]*", re.ASCII)
_THE_SHELLS_OWN: Final = re.compile(
    r"[-+].*|\.|alias|bg|bind|break|builtin|caller|case|cd|chdir|command|compgen|complete|compopt"
    "|continue|coproc|declare|dirs|disown|do|done|echo|elif|else|enable|esac|eval|exec|exit|export"
    "|false|fc|fg|fi|for|function|getopts|hash|help|history|if|in|jobs|kill|let|local|logout"
    "|mapfile|popd|printf|pushd|pwd|read|readarray|readonly|return|select|set|shift|shopt|source"
    "|suspend|test|then|times?|trap|true|type|typeset|ulimit|umask|unalias|unset|until|wait|while"
)
_STEERS_THE_SHELL: Final = re.compile(rb"\0(?:BASH|SHELLOPTS|POSIXLY_CORRECT|EXECIGNORE)")
"""Variables that give the shell a start-up file, a function or an option, so it must be used."""


def without_shell(
    script: str, env: Mapping[bytes, bytes]
) -> tuple[list[str], Mapping[bytes, bytes]] | None:
    """The arguments and variables with which to start the program. None if a shell is needed."""
    words = _words(script)
    if (
        not words
        or b"~" in env.get(b"PATH", b"~")
        or _STEERS_THE_SHELL.search(b"\0".join([b"", *env]))
    ):
        return None
    here, said = os.getcwdb(), env.get(b"PWD", b"")
    if said != here and not (said.startswith(b"/") and os.path.realpath(said) == here):
        env = {**env, b"PWD": here}
    return words, env


@lru_cache(256)
def _words(script: str) -> list[str] | None:
    """
    >>> _words("./tool --name='a b' x"), _words("./tool *.c"), _words("cd src")
    (['./tool', '--name=a b', 'x'], None, None)
    """
    found = _PLAIN.fullmatch(script.lstrip(" \t\n"))
    if not found or _THE_SHELLS_OWN.fullmatch(found[1]):
        return None
    return shlex.split(script) if "'" in script or '"' in script else script.split()
