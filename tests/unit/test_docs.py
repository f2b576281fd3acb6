"""What the manual shows and names exists. tests/e2e/test_manual.py runs what needs a server."""

import doctest
import re

import click
import pytest

from dagdispatch import load
from dagdispatch.cli import main
from tests.support.fleet import ROOT
from tests.support.manual import FENCED, PAGES, blocks, name_of, read

FLAG = re.compile(r"(?<![\w-])--?[a-zA-Z][a-z-]*")
OTHER_PROGRAMS_FLAGS = {"--appendonly"}
SHOWN_AS_WRONG = {"huge.yaml"}


def pages_with(text):
    return pytest.mark.parametrize("page", [p for p in PAGES if text in read(p)], ids=name_of)


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def subcommands(command):
    if not isinstance(command, click.Group):
        return {}
    context = click.Context(command)
    return {name: command.get_command(context, name) for name in command.list_commands(context)}


def flags(command):
    return {"--help", *(flag for option in command.params for flag in option.opts)}


def all_flags(command):
    return flags(command).union(*map(all_flags, subcommands(command).values()))


def unknown_words(line):
    """Those of a command line, after `dagdispatch`, that name no command or flag of it."""
    command, words = main, line.split()
    while words and subcommands(command) and re.fullmatch("[a-z]+", words[0]):
        name = words.pop(0)
        if not (command := subcommands(command).get(name)):
            return [name]
    known = all_flags(command)
    return [flag for flag in FLAG.findall(" ".join(words)) if flag not in known]


@pages_with(">>>")
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A closing fence would otherwise be read as expected output.
    text = read(page).replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.DocTestRunner(optionflags=options).run(examples)
    assert attempted and not failed


@pages_with("```yaml")
def test_the_graphs_are_valid(page, tmp_path):
    for block in (each for each in blocks(page, "yaml") if each.file not in SHOWN_AS_WRONG):
        (tmp_path / "graph.yaml").write_text(block.text, encoding="utf-8")
        assert len(load(tmp_path / "graph.yaml"))


@pages_with("](")
def test_the_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pages_with("dagdispatch")
def test_the_commands_and_flags_exist(page):
    spans = re.findall(r"`([^`]+)`", prose(page))
    scripts = [block.text for block in blocks(page, "sh", "console")]
    commands = "|".join(subcommands(main))
    whole = re.compile(r"(?:^|\$ |\$\(|exec \w+ )dagdispatch ([^\n|#;&)]*)", re.MULTILINE)
    lines = [line for text in spans + scripts for line in whole.findall(text)]
    lines += [span for span in spans if re.match(f"--|({commands}) ", span)]
    assert {word for line in lines for word in unknown_words(line)} <= OTHER_PROGRAMS_FLAGS


def test_a_wrong_command_or_flag_would_be_noticed():
    assert unknown_words("schedule edit") == ["edit"]
    assert unknown_words("status --run 3f2a --detach") == ["--detach"]


def test_every_command_and_flag_is_in_the_manual():
    manual = "\n".join(map(read, PAGES))
    reference = read(ROOT / "docs" / "command-line.md")
    assert [name for name in subcommands(main) if f"`{name}" not in reference] == []
    named = set(FLAG.findall(manual))
    options = [option for command in subcommands(main).values() for option in command.params]
    visible = [o for o in options if isinstance(o, click.Option) and not o.hidden]
    assert [option.opts for option in visible if named.isdisjoint(option.opts)] == []
