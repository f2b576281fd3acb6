"""The JSON Schema of a graph file, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema
from pydantic_core import core_schema as cs

from dagdispatch.manifest.keys import TASK_KEYS, TOP_KEYS, Key
from dagdispatch.manifest.kinds import either
from dagdispatch.readiness.rules import RULES


def json_schema() -> dict[str, Any]:
    """It checks single values under their usual spellings; `validate` checks the rest."""
    task = cs.definition_reference_schema("task")
    listed = cs.list_schema({**task, "metadata": _adding(required=["id"])})
    tasks = either(listed, cs.dict_schema(cs.str_schema(), cs.nullable_schema(task)))
    top = _mapping(TOP_KEYS, "top", defaults=task, tasks=tasks)
    trigger = cs.str_schema(metadata=_adding(examples=list(RULES)))
    file = cs.definitions_schema(
        cs.nullable_schema(either(top, listed)), [_mapping(TASK_KEYS, "task", trigger=trigger)]
    )
    generator = GenerateJsonSchema(union_format="primitive_type_array")
    header = {"$schema": generator.schema_dialect, "title": "dagdispatch graph"}
    return header | generator.generate(file)


def _mapping(keys: Mapping[str, Key], name: str, **kinds: CoreSchema) -> CoreSchema:
    fields = {
        spelling: cs.typed_dict_field(
            cs.nullable_schema(kinds.get(field, key.kind)),
            required=False,
            metadata=_adding(title=key.name, description=key.summary),
        )
        for field, key in keys.items()
        for spelling in (key.name, field.rstrip("_"), *key.aliases)
    }
    return cs.typed_dict_schema(fields, ref=name)


def _adding(**keywords: Any) -> dict[str, Any]:
    return {"pydantic_js_updates": keywords}
