"""Telling uv which package index this machine has set for pip.

uv reads none of pip's settings, and would look for a private package's name on PyPI.
"""

import configparser
import os
import sys
from collections.abc import Mapping
from typing import Final

from dagdispatch.model.values import BOOLEANS
from dagdispatch.worker.endings import TaskError

_SETTINGS: Final = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "NO_INDEX")
_UVS_INDEXES: Final = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX")


def _files(variables: Mapping[str, str]) -> list[str]:
    """In pip's order: a later one overrides an earlier one."""
    named = variables.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    home = variables.get("HOME") or os.path.expanduser("~")
    shared = (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    own = [f"{home}/.pip", f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip"]
    folders = [*(f"{each}/pip" for each in shared), "/etc", *([] if os.path.exists(named) else own)]
    return [*(f"{folder}/pip.conf" for folder in (*folders, sys.prefix)), named]


def _pips_settings(variables: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser()
    for file in _files(variables):
        try:
            parser.read(file)
        except (configparser.Error, UnicodeError):  # Its text may quote a password.
            raise TaskError(f"its requirements were not installed: {file} is malformed") from None
    found = {
        key.lstrip("-").replace("-", "_").upper(): value
        for section in filter(parser.has_section, ("global", "install"))
        for key, value in parser.items(section)
    }
    return {name: variables.get(f"PIP_{name}") or found.get(name, "") for name in _SETTINGS}


def index_for_uv(variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables for `uv pip install`, and its flags. uv's own variables come first."""
    pips = _pips_settings(variables)
    links = (os.path.expanduser(each) for each in pips["FIND_LINKS"].split())
    added = {
        "UV_INDEX_URL": "" if "UV_DEFAULT_INDEX" in variables else pips["INDEX_URL"].strip(),
        "UV_EXTRA_INDEX_URL": " ".join(pips["EXTRA_INDEX_URL"].split()),
        # pip passes over a folder that is missing, and uv fails.
        "UV_FIND_LINKS": ",".join(each for each in links if "://" in each or os.path.exists(each)),
    }
    no_index = BOOLEANS.get(pips["NO_INDEX"].lower()) and variables.keys().isdisjoint(_UVS_INDEXES)
    return {k: v for k, v in added.items() if v} | dict(variables), ["--no-index"] * bool(no_index)
