"""Rewrites a schema of any draft, or of OpenAPI, as one of draft 2020-12 with no references.

Both the constraint and the validator are made from the result, so they read a schema alike, and neither
has anything to resolve or fetch.
"""

import re
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from referencing import Registry, Specification
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from beam_llm.schemas.arrow import Document
from beam_llm.schemas.paths import child, refusal

UNCHECKED = "x-unchecked"
"""Holds keywords that the declared draft ignores. They guide the model, but cannot fail an answer."""

# References can multiply a short schema beyond any memory.
_MOST_PARTS = 20_000
_MOST_LEVELS = 48
_KEYWORDS = {*Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains"}
_OF_MEMBERS = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_OF_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_NOT_ABOUT_THE_VALUE = {
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$defs", "definitions"),
    *("examples", "dependencies", "additionalItems", "contentSchema", "nullable", UNCHECKED),
}
_NEWER_THAN_DRAFT_7 = {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_IGNORED_BY_DRAFT = {
    "draft-07": _NEWER_THAN_DRAFT_7,
    "draft-06": _NEWER_THAN_DRAFT_7 | {"if"},
    "draft-04": _NEWER_THAN_DRAFT_7 | {"if", "const", "contains", "propertyNames"},
}
# A malformed pointer or id makes `referencing` raise whatever Python does.
_LOOKUP_ERRORS = (Unresolvable, NoSuchResource, ValueError, TypeError, AttributeError)


class Budget:
    """Counts the parts that a schema expands to."""

    def __init__(self) -> None:
        self._parts = 0

    def spend(self, path: str) -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise refusal(path, f"expands to more than {_MOST_PARTS:,} parts. Use a smaller schema.")


def standardize(document: Document) -> Any:
    """Raises `ConfigurationError` if `document` is invalid or recursive, or refers to what it lacks."""
    if not isinstance(document.get("$schema", ""), str):
        raise refusal("", 'is not valid JSON Schema: its "$schema" must be a URL. Leave it out.')
    return _Standardizer(document).run()


class _Standardizer:
    def __init__(self, document: Document) -> None:
        draft = specification_with(document.get("$schema", ""), default=DRAFT202012)
        self._draft = draft.name if "$schema" in document else None
        # The library's own search for subschemas fails on `dependencies`, and on mixed drafts.
        self._specification: Specification[Any] = Specification(  # type: ignore[call-arg]
            name=draft.name,
            id_of=draft.id_of,
            subresources_of=_subschemas,
            anchors_in=lambda _, contents: draft.anchors_in(contents),
            maybe_in_subresource=draft.maybe_in_subresource,
        )
        self._document = document
        self._budget = Budget()
        self._checked: set[int] = set()

    def run(self) -> Any:
        return self._rewrite(self._document, self._enter(self._document, None), "", (), ())

    def _enter(self, schema: Any, resolver: Any) -> Any:
        """The resolver for references inside `schema`, which may have a base of its own."""
        resource = self._specification.create_resource(schema)
        try:
            if resolver is None:
                return Registry().resolver_with_root(resource)
            return resolver.in_subresource(resource) if isinstance(schema, dict) else resolver
        except _LOOKUP_ERRORS:
            raise refusal("", 'has an "$id" or an "id" that is not a URL. Leave it out.') from None

    def _rewrite(self, schema: Any, resolver: Any, path: str, place: tuple, within: tuple[int, ...]) -> Any:
        """`path` names the field of the answer, and `place` the part of the document."""
        self._budget.spend(path)
        if isinstance(schema, bool):
            return schema
        if id(schema) in within or "$dynamicRef" in schema or "$recursiveRef" in schema:
            raise refusal(
                path,
                "is recursive, and a column has a fixed depth. Spell out the levels that you need, "
                "or make that field free-form JSON ({} in JSON Schema, Any in pydantic).",
            )
        if len(within) > _MOST_LEVELS:
            raise refusal(path, "is nested too deeply. Use a flatter one.")
        modern = _modern(schema, reads_dependencies=self._draft in (None, *_IGNORED_BY_DRAFT))
        if id(schema) not in self._checked:
            _check(modern, path, place)
            self._checked.add(id(schema))
        within = (*within, id(schema))

        def rewrite_part(part: Any, key: str, *name: Any) -> Any:
            field = child(path, *name) if key in ("properties", "patternProperties") else path
            field += "[]" if key in _OF_MEMBERS else ""
            return self._rewrite(part, self._enter(part, resolver), field, (*place, key, *name), within)

        modern = _map_subschemas(modern, rewrite_part)
        reference = modern.pop("$ref", None)
        if ignored := _IGNORED_BY_DRAFT.get(self._draft or ""):
            # Up to draft 7, a $ref also hides the keywords beside it.
            hidden = ignored if reference is None else _KEYWORDS
            modern[UNCHECKED] = {key: modern.pop(key) for key in list(modern) if key in hidden}
        # It goes under allOf, since the schema may have a dependentSchemas of its own.
        if (dependencies := modern.pop("dependencies", None)) and not (ignored and reference is not None):
            modern["allOf"] = [*modern.get("allOf", ()), {"dependentSchemas": dependencies}]
        if reference is not None:
            target = _look_up(reference, resolver)
            inlined = self._rewrite(target.contents, target.resolver, path, (reference,), within)
            modern["allOf"] = [inlined, *modern.get("allOf", ())]
        is_nullable = schema.get("nullable") is True or schema.get("x-nullable") is True
        return {"anyOf": [modern, {"type": "null", "nullable": True}]} if is_nullable else modern


def _modern(schema: Document, reads_dependencies: bool) -> Document:
    """A copy with the spellings of 2020-12. A schema that names no draft may have those of any."""
    modern = {key: value for key, value in schema.items() if key not in _NOT_ABOUT_THE_VALUE}
    if isinstance(modern.get("items"), list):
        if prefix := modern.pop("items"):
            modern["prefixItems"] = prefix
        if "additionalItems" in schema:
            modern["items"] = schema["additionalItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(modern.get(exclusive), bool) and modern.pop(exclusive) and bound in modern:
            modern[exclusive] = modern.pop(bound)
    if reads_dependencies and isinstance(dependencies := schema.get("dependencies"), dict):
        modern["dependencies"] = {
            name: {"required": rule} if isinstance(rule, list) else rule
            for name, rule in dependencies.items()
        }
    return modern


def _map_subschemas(schema: Document, change: Callable[..., Any]) -> Document:
    """A copy in which each subschema is `change(subschema, keyword, [its name or index])`."""

    def apply(part: Any, *steps: Any) -> Any:
        return change(part, *steps) if isinstance(part, dict | bool) else part

    changed = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: apply(part, key, name) for name, part in value.items()}
        elif key in _OF_MEMBERS or key in _OF_THE_VALUE:
            is_list = isinstance(value, list)
            changed[key] = (
                [apply(part, key, at) for at, part in enumerate(value)] if is_list else apply(value, key)
            )
    return changed


def _subschemas(schema: Any) -> list[Document]:
    found: list[Any] = []
    _map_subschemas(schema, lambda part, *_: found.append(part))
    return [part for part in found if isinstance(part, dict)]


def _check(schema: Document, path: str, place: tuple) -> None:
    """Checks one level, so that whatever a $ref leads to is checked, wherever it is."""
    level = _map_subschemas(schema, lambda *_: True)
    try:
        Draft202012Validator.check_schema(level, format_checker=FormatChecker(()))
    except SchemaError as error:
        at = "/".join(map(str, (*place, *error.absolute_path)))
        raise refusal("", f'is not valid JSON Schema: at "{at}", {error.message}.') from None
    if old := sorted(level.keys() & {"extends", "disallow", "divisibleBy"}):
        raise refusal(path, f'has "{old[0]}", from draft 3. Write it as draft 4 or a later one does.')
    names = list(level.get("patternProperties", ()))
    for pattern in (level.get("pattern", ""), *names, "|".join(names)):  # jsonschema also joins them.
        try:
            re.compile(pattern)
        except (re.error, OverflowError, ValueError) as error:
            problem = f"is not valid JSON Schema, as Python's re reads patterns: {pattern!r} has {error}"
            raise refusal(path, f"{problem}. Rewrite the pattern.") from None


def _look_up(reference: str, resolver: Any) -> Any:
    try:
        target = resolver.lookup(reference)
    except _LOOKUP_ERRORS:
        problem = f'has the $ref "{reference}", which is not in it. Nothing is fetched: put it under "$defs".'
        raise refusal("", problem) from None
    if not isinstance(target.contents, dict | bool):
        raise refusal("", f'has the $ref "{reference}", which leads to no schema. Correct it.')
    return target
