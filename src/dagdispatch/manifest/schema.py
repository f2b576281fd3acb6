"""The JSON Schema of a graph file, for editors."""

from collections.abc import Mapping
from typing import Any

from dagdispatch.manifest.keys import TASK_KEYS, TOP_KEYS, Key
from dagdispatch.readiness.rules import RULES


def json_schema() -> dict[str, Any]:
    """It checks single values under their usual spellings; `validate` checks the rest."""
    task = {"$ref": "#/definitions/task"}
    task_keys, top_keys = _properties(TASK_KEYS), _properties(TOP_KEYS)
    task_keys["trigger"]["examples"] = list(RULES)
    task_list = {"type": "array", "items": {"allOf": [task], "type": "object", "required": ["id"]}}
    task_mapping = {"type": ["object", "null"], "additionalProperties": task}
    top_keys["defaults"]["anyOf"] = [task]
    top_keys["tasks"]["anyOf"] = [task_list, task_mapping]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dagdispatch graph",
        "type": ["object", "array", "null"],
        "properties": top_keys,
        "items": task_list["items"],
        "definitions": {"task": {"type": ["object", "null"], "properties": task_keys}},
    }


def _properties(keys: Mapping[str, Key]) -> dict[str, dict[str, Any]]:
    return {
        name: {"description": key.summary, "anyOf": [key.kind.schema, {"type": "null"}]}
        for field, key in keys.items()
        for name in (key.name, field.rstrip("_"), *key.aliases)
    }
