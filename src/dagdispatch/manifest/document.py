"""Bytes to `nodes`, built from the parser's events so that no value or key is lost on the way."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from dagdispatch.manifest.limits import ALIAS_ALLOWANCE, ALIAS_FACTOR, MAX_DEPTH, MAX_FILE_BYTES
from dagdispatch.manifest.nodes import Bare, Items, Pairs
from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.model.values import NUMBER, WORDS
from dagdispatch.phrases import quoted

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NUMBER_STARTS = frozenset("-0123456789")
_REMEMBERED = 50_000
_NO_LINES: list[int] = []
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?[\s\[]*\{\s*(?:\? )?"')
_JSON_ESCAPE = re.compile(rb"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_JSON_TOKEN = re.compile(rb'("(?:[^"\\]|\\.)*+")(\s*:)?|\t')
_LINE_BREAKS = re.compile(rb"\xc2\x85|\xe2\x80[\xa8\xa9]")
_NOT_IN_YAML = re.compile(_LINE_BREAKS.pattern + rb"|\x7f|\xc2[\x80-\x9f]|\xef\xbf[\xbe\xbf]")
_STAND_IN = 0x100000
_ORIGINALS = {_STAND_IN + code: code for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)} | {
    _STAND_IN: 0xFFFE,
    _STAND_IN + 1: 0xFFFF,
}
"""The YAML parser would fold or refuse these characters. So private-use ones stand in for them
while it runs, and this maps those back."""
_HINTS = {
    b"```": "Remove the Markdown fence (```).",
    "\N{NO-BREAK SPACE}".encode(): "Replace the no-break space on or above this line by a space.",
    b"\t": "Indent with spaces, not tabs.",
    b"${{": "Inside [...] or {...}, put a value that holds ${{ ... }} in quotes.",
    b"// ": "A comment starts with #, not //.",
    b"": 'Check the indentation and brackets, and quote text that holds ": " or " #".',
}
"""The likely cause of a syntax error, by what its line or the one before holds."""


def parse(data: bytes, report: ProblemReport) -> Any:
    """The one document in `data`; None if it is empty."""
    original = data
    if _JSON_START.match(data):
        data = _JSON_ESCAPE.sub(_join_surrogates, data)
    try:
        return _Builder(data, report).build()
    except yaml.MarkedYAMLError as error:
        if _is_json(original):
            with suppress(yaml.YAMLError):
                return _Builder(_JSON_TOKEN.sub(_as_yaml, data), report).build()
        if "depth" in str(error.problem) and error.problem_mark:  # The parser's own limit.
            raise _too_deep(report, error.problem_mark.line) from None
        raise report.fatal("syntax", *_explain(error, data)) from None
    except yaml.reader.ReaderError as error:
        message = f"the file is not readable text: {error.reason}"
        hint = "Save it as UTF-8, without control characters."
        line = data.count(b"\n", 0, error.position) + 1
        raise report.fatal("syntax", message, hint, line) from None


def _too_deep(report: ProblemReport, at: int) -> Exception:
    return report.fatal(
        "limit", f"values are nested more than {MAX_DEPTH} deep", "Flatten them.", at + 1
    )


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def _as_yaml(token: re.Match[bytes]) -> bytes:
    """Rewrite a token of JSON that YAML refuses: a long key, a break before its colon, a tab."""
    return b"? " + token[0] if token[2] else token[1] or b" "


def _join_surrogates(escape: re.Match[bytes]) -> bytes:
    """JSON writes an emoji as two escapes, which YAML writes as one."""
    if not escape[1]:
        return escape[0]
    return b"\\U%08x" % ord(bytes.fromhex((escape[1] + escape[2]).decode()).decode("utf-16-be"))


def _explain(error: yaml.MarkedYAMLError, data: bytes) -> tuple[str, str, int]:
    at = error.problem_mark.line if error.problem_mark else 0
    message = str(error.problem)
    if error.context and error.context_mark:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    nearby = b"\n".join(data.split(b"\n", at + 1)[max(at - 1, 0) : at + 1])
    return message, next(hint for sign, hint in _HINTS.items() if sign in nearby), at + 1


class _Lately(dict[str, Any]):
    """The value of each unquoted text that was lately read."""

    def __missing__(self, text: str) -> Any:
        if len(self) > _REMEMBERED:
            self.clear()
        bare = text in WORDS or (text[:1] in _NUMBER_STARTS and NUMBER.fullmatch(text))
        value = self[text] = Bare(text) if bare else text or None
        return value


class _Builder:
    def __init__(self, data: bytes, report: ProblemReport) -> None:
        self._json = bool(_JSON_START.match(data))
        awkward = _NOT_IN_YAML if self._json else _LINE_BREAKS
        stand_ins = {chr(old).encode(): chr(new).encode() for new, old in _ORIGINALS.items()}
        self._swapped = 0
        if not (data.isascii() and b"\x7f" not in data) and data[:2] not in (
            b"\xff\xfe",
            b"\xfe\xff",
        ):
            data, self._swapped = awkward.subn(lambda found: stand_ins[found[0]], data)
        self._parser = _Parser(data)
        self._report = report
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Each anchor's value, and how long it would be if written out."""
        self._aliased = 0
        self._alias_limit = min(ALIAS_ALLOWANCE + ALIAS_FACTOR * len(data), MAX_FILE_BYTES)

    def build(self) -> Any:
        # One loop with local names: it runs once for every value in the file.
        scalar, starts = yaml.ScalarEvent, (yaml.MappingStartEvent, yaml.SequenceStartEvent)
        mapping_end, sequence_end = yaml.MappingEndEvent, yaml.SequenceEndEvent
        open_nodes: list[tuple[list[Any], list[int], Any, int]] = []
        values: list[Any] = []
        lines: list[int] = []
        # Keys and ids come again and again, and several values share a line. Each is kept once.
        lately, line = _Lately(), 0
        value: Any
        event: Any
        for event in iter(self._next_restored if self._swapped else self._parser.get_event, None):
            kind, aliased = type(event), self._aliased
            if kind is scalar:
                start, value = event, event.value if event.style else lately[event.value]
            elif kind in starts:
                if len(open_nodes) == MAX_DEPTH:
                    raise _too_deep(self._report, event.start_mark.line)
                open_nodes.append((values, lines, event, aliased))
                values, lines = [], []
                continue
            elif kind is mapping_end:
                value = self._mapping(values, lines[::2])
                values, lines, start, aliased = open_nodes.pop()
            elif kind is sequence_end:
                value, own = Items(values), lines
                values, lines, start, aliased = open_nodes.pop()
                beside_its_key = len(open_nodes) > 1 and own[-1:] == lines[-1:]
                value.lines = _NO_LINES if beside_its_key else own
            else:
                if kind is yaml.AliasEvent:
                    values.append(self._alias(event))
                    lines.append(event.start_mark.line)
                continue
            if start.tag or start.anchor:
                self._label(start, value, event.end_mark.index + self._aliased - aliased)
            values.append(value)
            if start.start_mark.line != line:
                line = start.start_mark.line
            lines.append(line)
        return self._only_document(values, lines)

    def _next_restored(self) -> Any:
        event = self._parser.get_event()
        if isinstance(event, yaml.ScalarEvent):
            event.value = event.value.translate(_ORIGINALS)
        return event

    def _only_document(self, documents: list[Any], lines: list[int]) -> Any:
        written = [pair for pair in zip(documents, lines, strict=True) if pair[0] is not None]
        for _, line in written[1:2]:
            hint = "A file holds one graph. Remove the --- line, or use one file for each."
            self._report.add("syntax", "a second document starts here", hint, line + 1)
        return written[0][0] if written else None

    def _label(self, start: Any, value: Any, end: int) -> None:
        if start.tag:
            message = f"{quoted(start.tag)} is a YAML tag, and tags are not supported"
            hint = 'If the value is text that starts with "!", put it in quotes.'
            self._report.add("syntax", message, hint, start.start_mark.line + 1)
        if start.anchor:
            self._report.anchor_lines.add(start.start_mark.line + 1)
            self._anchors[start.anchor] = value, end - start.start_mark.index

    def _alias(self, event: Any) -> Any:
        line = event.start_mark.line + 1
        if event.anchor not in self._anchors:
            message = f"the alias {quoted('*' + event.anchor)} follows no complete anchor"
            hint = 'Define it earlier with "&", or put text that starts with "*" in quotes.'
            raise self._report.fatal("syntax", message, hint, line)
        value, length = self._anchors[event.anchor]
        self._aliased += length
        if self._aliased > self._alias_limit:
            message = f"aliases expand to more than {self._alias_limit:,} characters"
            raise self._report.fatal("limit", message, "Share values with `defaults`.", line)
        return value

    def _mapping(self, flat: list[Any], lines: list[int]) -> Pairs:
        halves = iter(flat)
        try:
            pairs = Pairs(zip(halves, halves, strict=False))
        except TypeError:
            return self._careful_mapping(flat, lines)
        if len(pairs) < len(lines) or "<<" in pairs or None in pairs:
            return self._careful_mapping(flat, lines)
        pairs.lines = lines
        return pairs

    def _careful_mapping(self, flat: list[Any], lines: list[int]) -> Pairs:
        """A mapping with a merge key, or with a key that is repeated or is not text."""
        found: dict[str, tuple[Any, int]] = {}
        for key, value, line in zip(flat[::2], flat[1::2], lines, strict=True):
            if not isinstance(key, str):
                hint = 'Put a value that starts with "{" in quotes.'
                self._report.add("syntax", "a key is missing or is not text", hint, line + 1)
            elif key in found:
                first = found[key][1] + 1
                message = f"the key {quoted(key)} is given twice, on lines {first} and {line + 1}"
                hint = "Rename or remove one of them."
                self._report.add("duplicate_key", message, hint, line + 1, first_line=first)
            else:
                found[key] = value, line
        if "<<" in found and not self._json:
            self._merge(found, *found.pop("<<"))
        pairs = Pairs((key, value) for key, (value, _) in found.items())
        pairs.lines = [line for _, line in found.values()]
        return pairs

    def _merge(self, found: dict[str, tuple[Any, int]], sources: Any, at: int) -> None:
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, Pairs):
                hint = "Write `<<: *name`, where `&name` marks a mapping."
                self._report.add("syntax", "only mappings can be merged", hint, at + 1)
                continue
            for (key, value), line in zip(source.items(), source.lines, strict=True):
                found.setdefault(key, (value, line))
