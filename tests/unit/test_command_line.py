import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dagdispatch.cli.root import COMMANDS, main

MANUAL = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")


def invoke(*words, **env):
    return CliRunner().invoke(main, words, env=env, prog_name="dagdispatch")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_listed_and_documented_and_has_an_example(name):
    assert f"\n  {name} " in invoke("--help").output
    assert f"`{name}" in MANUAL
    assert "Example" in invoke(name, "--help").output


def test_help_loads_no_heavy_library():
    program = (
        "import sys; from dagdispatch.cli import main; "
        "main(['--help'], standalone_mode=False); "
        "assert not {'redis', 'rq', 'pydantic', 'rich'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["stauts"], 'Did you mean "status"?'),
        (["run", "graph.yaml"], 'Did you mean "submit"?'),
        (["graph.yaml"], "dagdispatch submit graph.yaml"),
        (["cancel"], "`dagdispatch runs` lists them"),
        (["wait"], "wait needs --run"),
        (["submit", "graph.yaml", "-j", "2"], "dagdispatch worker -j N"),
        (["submit", "graph.yaml", "--plugin", "mine"], "dispatchers with --plugin"),
        (["mark", "a", "running", "--run", "1"], "'success', 'failed', 'skipped'"),
        (["mark", "a", "success", "--run", "1", "--result", "ok"], "--result is not JSON"),
        (["claim", "--run", "1", "--lease", "soon"], "500ms"),
    ],
)
def test_a_mistake_gets_a_hint_before_any_server_is_asked(words, hint, tmp_path):
    result = invoke(*words, DAGDISPATCH_REDIS_URL=f"unix://{tmp_path}/absent")
    assert result.exit_code == 2
    assert hint in result.stderr


def test_the_nearest_server_flag_wins_and_an_unreachable_server_is_one_line(tmp_path):
    before, after = (("--redis-url", f"unix://{tmp_path}/{name}") for name in ("before", "after"))
    env = {"DAGDISPATCH_REDIS_URL": f"unix://{tmp_path}/env"}
    for name, words in {
        "env": ["status"],
        "before": [*before, "status"],
        "after": [*before, "status", *after],
    }.items():
        result = invoke(*words, **env)
        assert result.exit_code == 3
        assert result.stderr.startswith(f"Cannot reach the server at unix://{tmp_path}/{name}:")
        assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "offered"), [("sta", "plain,status"), ("submit --fa", "plain,--fail-fast")]
)
def test_the_shell_completes_commands_and_flags(line, offered):
    words = {"COMP_WORDS": f"dagdispatch {line}", "COMP_CWORD": str(len(line.split()))}
    assert invoke(_DAGDISPATCH_COMPLETE="bash_complete", **words).output.split() == [offered]
