"""Reading from a command's text which scripts it starts, and which variables they name."""

import errno
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from glob import escape
from posixpath import dirname, join, normpath
from string import Template
from typing import Final

from dagdispatch.caching.disks import Files, is_a_file

LONGEST: Final = 1 << 20
_MOST_SCRIPTS: Final = 10_000

_PATH: Final = r"""(?:"[^"\n$]+"|'[^'\n]+'|[\w./+@-]+)"""
_START: Final = (
    r"(?:^|[;&|(`{!]|\b(?:exec|time|env|nohup|command|sudo|if|then|else|do|while|until)\s)"
)
_INTERPRETER: Final = (
    r"(?:\bsource|(?<![^\s;&|(])\.|\b(?:(?:ba|z|da)?sh|python[\d.]*|node|perl|ruby|Rscript))"
)
_STARTED: Final = re.compile(
    rf"""{_START}[ \t]*(?:\w+=\S*[ \t]+)*(?=["']?[^\s"']*/|["'][^"'\n]*/)({_PATH})"""
    rf"|{_INTERPRETER}(?:[ \t]+-[\w-]+)*[ \t]+({_PATH})",
    re.MULTILINE,
)
_A_SCRIPT: Final = re.compile(
    r"(?<![\w./+@-])(\./[\w./+@-]+|[\w./+@-]+\.(?:sh|bash|py|js|mjs|cjs|rb|pl|R|awk)\b)"
)
_SIGNS: Final = re.compile(r"/|\.(?:sh|bash|py|js|mjs|cjs|rb|pl|R|awk)\b|" + _INTERPRETER)
_IMPORT: Final = re.compile(
    r"(?:^|[;:\"'])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+"
    r"(\((?:[\w\s,]|#[^\n]*+)*+|(?:[\w., \t]|\\\n)+)"
    r"|\bpython[\d.]* +-m +([\w.]+)",
    re.MULTILINE,
)
_ENTERED: Final = re.compile(rf"\b(?:cd|pushd)[ \t]+({_PATH})")
_VARIABLE: Final = re.compile(
    r"""\$\{?[#!]?([A-Za-z_]\w*)|(?:\benviron(?:\.get)?|\b[gG]etenv|\bENV|\bprocess\.env|\bprintenv)"""
    r"""[\[({.\s]+["']?([A-Za-z_]\w*)|["'](\w+)["'] +(?:not +)?in +(?:os\.)?environ"""
    r"|\[ +(?:! +)?-v +(\w+)"
)
_ARITHMETIC: Final = re.compile(r"\(\(([^()\n]*)")
_WORD: Final = re.compile(r"""[^\s;&|()<>`"']+""")
_QUOTED: Final = re.compile(r""""[^"\n]+"|'[^'\n]+'""")
_IMPORT_PATH: Final = re.compile(r"""\bPYTHONPATH=["']?([^\s"']+)""")


@lru_cache(1024)
def variables_in(text: str) -> frozenset[str]:
    counted = re.findall(r"\b[A-Z_][A-Z_0-9]*\b", " ".join(_ARITHMETIC.findall(text)))
    return frozenset((*counted, *(n for names in _VARIABLE.findall(text) for n in names if n)))


def words_of(command: str | Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Those that may be relative paths, as patterns for `glob`."""
    if isinstance(command, str):
        bare = _WORD.findall(_QUOTED.sub(" ", command))
        others = _unquoted((*_WORD.findall(command), *_QUOTED.findall(command)))
        texts = [*bare, *map(escape, others)]
        filled = {name: escape(value) for name, value in variables.items()}
        command = [Template(text).safe_substitute(filled) for text in texts]
    else:
        command = [*map(escape, command)]
    words = dict.fromkeys(word for each in command for word in (each, each.rpartition("=")[2]))
    return [word for word in words if word and word[0] != "/" and "\0" not in word]


def _unquoted(words: Iterable[str]) -> Iterator[str]:
    return (word.strip("\"'") for word in words if word)


@lru_cache(1024)
def _named(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The paths that may be scripts, and the folders in which they may start."""
    if not _SIGNS.search(text) and "import" not in text:
        return (), ()
    paths = [*_unquoted(word for pair in _STARTED.findall(text) for word in pair)]
    paths += _A_SCRIPT.findall(text)
    for package, names, main in _IMPORT.findall(text) if "import" in text or "-m" in text else ():
        listed = re.sub(r"#.*|[(\\]", "", names).split(",")
        inner = (f"{package}.{name.split()[0]}" for name in listed if name.strip())
        for module in filter(None, (package, main, *inner)):
            path = "../" * max(len(package) - len(package.lstrip(".")) - 1, 0)
            for name in filter(None, module.split(".")):
                paths += f"{path}{name}.py", f"{path}{name}/__init__.py"
                path += f"{name}/"
            paths += [f"{path}__main__.py"] * (module == main)
    folders = [*_unquoted(_ENTERED.findall(text))] + ["src"] * any(p.endswith(".py") for p in paths)
    folders += (each for listed in _IMPORT_PATH.findall(text) for each in listed.split(":"))
    return (*dict.fromkeys(paths),), (*folders,)


def started_by(
    command: str | Sequence[str], files: Files, import_path: str
) -> tuple[dict[str, str | None], set[str]]:
    """The descriptions of the paths that may be a command's scripts, and the variables they name.

    A path that is absolute counts only as the end of one, as in `$(dirname $0)/lib.sh`.
    """
    if not isinstance(command, str):
        command = (
            " ".join(f'"{word}"' if " " in word and "\n" not in word else word for word in command)
            + "\n"
            + "\n".join(command[1:])
        )
    scripts, variables, texts = dict[str, str | None](), set[str](), [(command, "")]
    folders = dict.fromkeys(import_path.split(":"))
    for text, folder in texts:
        variables |= variables_in(text)
        named, entered = _named(text)
        folders |= dict.fromkeys(entered)
        bases = dict.fromkeys(("", folder, *folders))
        for path in (normpath(join(base, each.lstrip("/"))) for each in named for base in bases):
            if path in scripts or len(path) > 1000:
                continue
            scripts[path] = _description(files, path)
            if is_a_file(scripts[path]) and b"\0" not in (data := files.read(path, LONGEST)):
                texts.append((data.decode(errors="replace"), dirname(path)))
            if len(texts) > _MOST_SCRIPTS + 1:
                reason = f"the command leads to more than {_MOST_SCRIPTS:,} scripts"
                raise OSError(errno.E2BIG, reason, path)
    return scripts, variables


def _description(files: Files, path: str) -> str | None:
    try:
        return files.describe(path)
    except OSError:  # The word only looks like a path.
        return None
