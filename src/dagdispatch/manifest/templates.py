"""Checking that each `${{ ... }}` reference can have a value where it stands."""

from collections import defaultdict, deque
from functools import cached_property, partial

from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.matrix import Counterparts
from dagdispatch.manifest.problems import did_you_mean
from dagdispatch.manifest.values import BadValueError
from dagdispatch.model.edges import Edges
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.expansion import NAME_KEYS, bind_names
from dagdispatch.model.references import (
    A_WHOLE_RESULT,
    DISPATCHER_KEYS,
    LITERAL_OPENING,
    OPENING,
    WORKER_KEYS,
    Condition,
    Lookup,
    Reference,
    condition,
    holds,
    map_templates,
    references,
    split,
)
from dagdispatch.model.task import KEYS, Task, keys_with, spelling
from dagdispatch.model.values import NUMBER, as_boolean
from dagdispatch.phrases import printable, quoted, some_quoted

_FIXED = keys_with(references="refused")
_FIELDS = KEYS.keys() - keys_with(references="text")
_MOST_SCANNED = 20
_FORMS = (
    "Use params.NAME, matrix.NAME, item, results.ID or env.NAME."
    f" For the text itself write {LITERAL_OPENING}."
)
_COUNTERPART = 'A counterpart\'s result is ${{ results["ID[p=${{ matrix.p }}]"] }}.'


def check_templates(draft: Draft) -> None:
    """Also rewrites each `results` reference so that its first step is a whole task id."""
    checker = _Checker(draft)
    for task in draft.special:
        checker.check(task)
    checker.check_ancestors()


class _Checker:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._counterparts = Counterparts(draft)
        self._readers: dict[str, list[tuple[Task, str]]] = defaultdict(list)
        """For each id, the tasks that read its result, and in which field."""

    def check(self, task: Task) -> None:
        fields = vars(task)
        if isinstance(task.for_each, str) and OPENING not in task.for_each:
            fields["for_each"] = str(Reference("results", (task.for_each,)))
        sound = True
        templated = [f for f in fields if f in _FIELDS and OPENING in str(fields[f])]
        for field in templated:
            try:
                fields[field] = map_templates(fields[field], partial(self._text, task, field))
            except (BadValueError, ExpansionError) as error:
                sound = False
                message = f"has a fault in {spelling(field)}: {error}"
                forms = _COUNTERPART if task.matrix and "[" in str(error) else _FORMS
                self._draft.refuse(task, field, "reference", message, getattr(error, "hint", forms))
        if templated and task.matrix and sound:
            self._bind_matrix(task)

    def _bind_matrix(self, task: Task) -> None:
        """Names that need no parameter are filled in now, so that a loaded graph shows them."""
        found = references([getattr(task, field) for field in NAME_KEYS])
        if found and all(root == "matrix" for root, _ in found):
            try:
                vars(task).update(vars(bind_names(task, {})))
            except ExpansionError as error:
                hint = "Change the matrix value."
                self._draft.refuse(task, "matrix", "reference", f"is not valid: {error}", hint)

    def _text(self, task: Task, field: str, text: str) -> str:
        usual = field in WORKER_KEYS and field != "run" and A_WHOLE_RESULT.fullmatch(text)
        if usual and usual[1] in task.depends_on[:_MOST_SCANNED]:
            return text
        if field in _FIXED:
            raise BadValueError("references do not work there", "Write the value itself.")
        if field == "run" and isinstance(task.run, str):
            raise BadValueError("a shell script cannot hold a reference", _script_hint(text))
        if field == "when":
            parsed = condition(text)
            self._check_comparison(parsed)
            return str(parsed._replace(reference=self._reference(task, field, parsed.reference)))
        parts = split(text)
        if field == "for_each" and isinstance(task.for_each, str) and len(parts) > 1:
            raise BadValueError("text is not a list", "Write one reference and nothing else.")
        return "".join(
            part.replace(OPENING, LITERAL_OPENING)
            if isinstance(part, str)
            else str(self._reference(task, field, part))
            for part in parts
        )

    def _check_comparison(self, parsed: Condition) -> None:
        """A parameter keeps the type of its default, so some comparisons could never hold."""
        params = self._draft.top.get("params") or {}
        root, path = parsed.reference
        default = params.get(path[0]) if root == "params" and len(path) == 1 else None
        if isinstance(default, bool):
            holds(str(parsed), Lookup(params))
        elif isinstance(default, int | float) and parsed.value:
            word = parsed.value.strip("'\"")
            if not NUMBER.fullmatch(word) and as_boolean(word) is None:
                message = f"{parsed.reference} is a number, and {parsed.value} is not"
                raise BadValueError(message, "Compare it with a number, or quote its default.")

    def _reference(self, task: Task, field: str, reference: Reference) -> Reference:
        root, path = reference
        shown = printable(str(reference))
        if field in NAME_KEYS and root not in ("params", "matrix"):
            hint = "Only params and matrix values work there."
            raise BadValueError(f"{shown} is not known before the run", hint)
        if field in DISPATCHER_KEYS and root == "env":
            hint = (
                "The dispatcher reads this key and never sees a worker's environment. Use params."
            )
            raise BadValueError(f"{shown} is known only on a worker", hint)
        if root == "item" and (task.for_each is None or field == "for_each"):
            raise BadValueError("there is no item here", "An item comes from the task's forEach.")
        if root in ("params", "matrix"):
            names = task.matrix if root == "matrix" else self._draft.top.get("params") or {}
            if path[0] not in names:
                hint = did_you_mean(str(path[0]), names) or f"Declare it under {root}."
                raise BadValueError(f"{shown} is not declared", hint)
        if root == "results":
            reference = self._with_whole_id(task, reference)
            self._readers[str(reference.path[0])].append((task, field))
        return reference

    def _with_whole_id(self, task: Task, reference: Reference) -> Reference:
        """The id is the first step if a task has that id, or else the fewest steps that are one."""
        path = reference.path
        if task.matrix and OPENING in str(path[0]) and path[0] not in self._draft.tasks:
            first, *others = self._counterparts.named(task, str(path[0]))
            if others:
                hint = "Give each of their matrix values, or read them in its inputs."
                raise BadValueError(
                    f"a result is one task's, not {some_quoted([first, *others])}", hint
                )
            path = first, *path[1:]
        for steps in range(1, min(len(path), 32) + 1):
            id = ".".join(map(str, path[:steps]))
            if id in self._draft.tasks or id in self._draft.matrices:
                self._note_ambiguity(id, path[steps:])
                return Reference("results", (id, *path[steps:]))
        hint = did_you_mean(str(path[0]), task.depends_on) or "Name a task that it depends on."
        raise BadValueError(f"there is no task {quoted(path[0])}", hint)

    def _note_ambiguity(self, id: str, rest: tuple[str | int, ...]) -> None:
        longer = f"{id}.{rest[0]}" if rest else None
        if longer in self._draft.tasks:
            self._draft.report.note(
                f"results.{printable(str(longer))} reads a key of task {quoted(id)}. For the task"
                f" {quoted(longer)}, write results[{quoted(longer)}]."
            )

    @cached_property
    def _edges(self) -> Edges:
        return Edges(self._draft.tasks)

    def check_ancestors(self) -> None:
        for id, readers in self._readers.items():
            missed = self._not_descendants(id, {self._edges.index[task.id] for task, _ in readers})
            for task, field in readers:
                if self._edges.index[task.id] in missed:
                    message = f"reads the result of {quoted(id)}, which is not one of its ancestors"
                    hint = "Add it to dependsOn."
                    if any(other.startswith(f"{id}.") for other in task.depends_on):
                        hint = 'An id with dots is written results["a.b"].'
                    elif task.matrix and any(o.startswith(f"{id}[") for o in task.depends_on):
                        hint = _COUNTERPART
                    self._draft.refuse(task, field, "not_ancestor", message, hint)

    def _not_descendants(self, id: str, wanted: set[int]) -> set[int]:
        """Those of `wanted` that do not follow `id`. The walk stops once it has met them all."""
        index, dependents = self._edges.index, self._edges.dependents
        instances = self._draft.matrices.get(id, [id])
        seen = set.intersection(*(set(dependents[index[i]]) for i in instances if i in index))
        wanted -= seen
        queue = deque(seen)
        while queue and wanted:
            for other in dependents[queue.popleft()]:
                if other not in seen:
                    seen.add(other)
                    wanted.discard(other)
                    queue.append(other)
        return wanted


def _script_hint(script: str) -> str:
    try:
        root, path = references(script)[0]
    except (ExpansionError, IndexError):
        return "Pass values through env. For the text itself write '$''{{'."
    variable = {"params": "DAGDISPATCH_PARAM_", "matrix": "DAGDISPATCH_MATRIX_", "env": ""}
    if root in variable and len(path) == 1:
        name = str(path[0]) if root == "env" else str(path[0]).upper().replace("-", "_")
        return f'Values reach a script as variables: write "${variable[root]}{name}".'
    if root == "item" and not path:
        return 'Values reach a script as variables: write "$DAGDISPATCH_ITEM".'
    return f'Add `env: {{VALUE: "{Reference(root, path)}"}}` and write "$VALUE".'
