"""`validate` and `schema`: checking a graph file without a server."""

import json

import click

from dagdispatch.cli.options import exec_option, json_option
from dagdispatch.cli.terminal import say


@click.command()
@click.argument("file")
@click.option("-p", "--param", "params", multiple=True, metavar="K=V", help="Check a parameter.")
@exec_option
@json_option
def validate(file: str, params: tuple[str, ...], exec: str | None, as_json: bool) -> None:
    """Check a graph file, and list every error in it.

    FILE is YAML, JSON or Python; - reads standard input. Exits 2 if it is invalid. With -p, the
    parameters are checked as `submit` would check them.

    \b
    Example:
      dagdispatch validate graph.yaml -p day=2027-01-02
    """
    from dagdispatch.manifest.checker import load
    from dagdispatch.manifest.param_types import missing
    from dagdispatch.manifest.prepare import parse_params, prepare
    from dagdispatch.model.errors import InvalidGraphError
    from dagdispatch.phrases import printable

    given = parse_params(params)
    try:
        graph = load(file)
        if given or not missing(graph.settings.params, graph.settings.param_types):
            graph = prepare(graph, given, exec=exec)
        elif graph.settings.without_exec and exec is None:
            raise InvalidGraphError(graph.settings.without_exec)
    except InvalidGraphError as error:
        if not as_json:
            raise
        errors = [problem.as_json() for problem in error.problems]
        click.echo(json.dumps({"valid": False, "errors": errors}))
        raise SystemExit(error.exit_code) from None
    notes = graph.settings.notes
    say(notes, err=True)
    tasks, dependencies = len(graph), sum(len(task.depends_on) for task in graph.tasks.values())
    if as_json:
        counts = {"total": tasks, "dependencies": dependencies}
        click.echo(json.dumps({"valid": True, "errors": [], "notes": notes, **counts}))
    else:
        click.echo(
            f"{printable(file)} is valid: {tasks:,} {'task' if tasks == 1 else 'tasks'},"
            f" {dependencies:,} {'dependency' if dependencies == 1 else 'dependencies'}."
        )


@click.command()
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema() -> None:
    """Print the graph file's JSON Schema, for editors.

    \b
    Example:
      dagdispatch schema > dagdispatch.schema.json
    Then start a graph file with:
      # yaml-language-server: $schema=dagdispatch.schema.json
    """
    from dagdispatch.manifest.kinds import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
