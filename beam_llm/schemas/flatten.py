"""Rewrites a standardized schema in a small dialect that the Arrow type and the constraint are read from.

In that dialect a schema is `{}`, or `{"anyOf": [...]}`, or has a single `type`. It has no
`allOf`, `oneOf` or `const`. It may be looser than the original, which answers are still checked against.
"""

from collections.abc import Iterator
from typing import Any

from beam_llm.schemas.arrow import Document
from beam_llm.schemas.drafts import UNCHECKED, Budget
from beam_llm.schemas.paths import child, refusal

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_SOMETIMES_REQUIRED = "x-sometimes-required"
_SHAPING_KEYWORDS = {"type", "enum", "properties", "items", "anyOf"}
_IMPLIED_TYPES = {
    "properties": "object",
    "additionalProperties": "object",
    "items": "array",
    "prefixItems": "array",
    "pattern": "string",
}


def flatten(standard: Any) -> Document:
    flattener = _Flattener()
    return flattener.finish(flattener.expand(standard, ""), "")


class _Flattener:
    def __init__(self) -> None:
        self._budget = Budget()

    def expand(self, schema: Any, path: str) -> Any:
        """`schema` with each `allOf` merged, and one spelling for what has several."""
        if isinstance(schema, bool):
            return {} if schema else False
        unchecked = schema.get(UNCHECKED, {})
        flat = {key: value for key, value in (schema | unchecked).items() if key not in ("allOf", UNCHECKED)}
        others = [self.expand(part, path) for part in (*schema.get("allOf", ()), *unchecked.get("allOf", ()))]
        if "const" in flat:
            flat["enum"] = [flat.pop("const")]
        if flat.get("additionalProperties") is True:
            del flat["additionalProperties"]  # It is the default. Only a schema in its place makes a map.
        for key in ("properties", "patternProperties"):
            if key in flat:
                flat[key] = {name: self.expand(value, child(path, name)) for name, value in flat[key].items()}
        for key in ("items", "additionalProperties", "propertyNames"):
            if key in flat:
                flat[key] = self.expand(flat[key], f"{path}[]")
        for key in ("prefixItems", "anyOf", "oneOf"):
            if key in flat:
                flat[key] = [self.expand(value, path + "[]" * (key == "prefixItems")) for value in flat[key]]
        flat.pop(_SOMETIMES_REQUIRED, None)
        if fields := dict(self._conditional_fields(flat, path)):
            flat[_SOMETIMES_REQUIRED] = fields
        last = [{"anyOf": flat.pop("oneOf")}] if "oneOf" in flat else []
        merged: Any = {}
        for other in (*others, flat, *last):
            merged = self._merge(merged, other, path)
        return merged

    def _conditional_fields(self, schema: Document, path: str) -> Iterator[tuple[str, Any]]:
        """The fields that only a condition requires. Without a column, no answer could meet it."""
        rules = [schema[key] for key in ("then", "else") if key in schema and "if" in schema]
        rules += schema.get("dependentSchemas", {}).values()
        rules += ({"required": names} for names in schema.get("dependentRequired", {}).values())
        fields: dict[str, list[Any]] = {}
        for rule in filter(None, (self.expand(rule, path) for rule in rules)):
            for option in filter(None, (rule, *rule.get("anyOf", ()))):
                declared = rule.get("properties", {}) | option.get("properties", {})
                named = {name: declared.get(name, {}) for name in option.get("required", ())}
                for name, field in (option.get(_SOMETIMES_REQUIRED, {}) | named).items():
                    fields.setdefault(name, []).append(field)
        return ((name, _either(options)) for name, options in fields.items())

    def finish(self, schema: Any, path: str) -> Document:
        """An expanded schema as alternatives of one type each."""
        branches = self._branches(schema, path)
        if not branches:
            raise refusal(path, "allows no value at all. Loosen it, or remove it.")
        # The null that `nullable` added may be there already.
        nulls = [branch for branch in branches if branch.get("type") == "null"]
        kept = [null for null in nulls if not null.get("nullable")] or nulls[:1]
        branches = [one for one in branches if one.get("type") != "null" or any(one is null for null in kept)]
        return {} if {} in branches else branches[0] if len(branches) == 1 else {"anyOf": branches}

    def _branches(self, schema: Any, path: str) -> list[Document]:
        self._budget.spend(path)
        if schema is False:
            return []
        if "anyOf" in schema:
            shared = {key: value for key, value in schema.items() if key != "anyOf"}
            options = (self._merge(shared, other, path) for other in schema["anyOf"])
            return [one for option in options for one in self._branches(option, path)]
        types = _types(schema) or [kind for key, kind in _IMPLIED_TYPES.items() if key in schema][:1]
        if "enum" in schema:
            groups: dict[str, list[Any]] = {}
            for value in schema["enum"]:
                kind = _TYPE_NAMES.get(type(value), "null")
                if kind == "integer" and "number" in types:
                    kind = "number"
                elif kind == "number" and "number" not in types and "integer" in types and value.is_integer():
                    kind, value = "integer", int(value)
                groups.setdefault(kind, []).append(value)
            allowed = [kind for kind in groups if kind in types or not types]
            return [self._typed({**schema, "type": kind, "enum": groups[kind]}, path) for kind in allowed]
        if not types:
            return [] if "type" in schema else [{}]
        return [self._typed({**schema, "type": kind}, path) for kind in types]

    def _typed(self, schema: Document, path: str) -> Document:
        item_path = f"{path}[]"
        if schema["type"] == "object":
            if (fields := schema.get("properties")) and schema.get("additionalProperties") is not False:
                extra = schema.get(_SOMETIMES_REQUIRED, {})
                schema["properties"] = fields | {name: extra[name] for name in extra if name not in fields}
            for key in ("properties", "patternProperties"):
                allowed = {name: value for name, value in schema.get(key, {}).items() if value is not False}
                schema[key] = {name: self.finish(value, child(path, name)) for name, value in allowed.items()}
            for name in schema.get("required", ()):
                if schema["properties"] and name not in schema["properties"]:
                    raise refusal(child(path, name), 'is required but has no type. Add it to "properties".')
            if schema.get("additionalProperties"):
                schema["additionalProperties"] = self.finish(schema["additionalProperties"], item_path)
            if names := schema.pop("propertyNames", None):
                schema["propertyNames"] = self.finish(self._merge({"type": "string"}, names, path), item_path)
        elif schema["type"] == "array":
            prefix = schema.get("prefixItems", [])
            most = min(int(schema.get("maxItems", len(prefix) + 1)), [*prefix, {}, False].index(False))
            schema["prefixItems"] = [self.finish(item, item_path) for item in prefix[:most]]
            if 0 < len(prefix) >= most:
                schema["items"] = False
            if schema.get("items"):
                schema["items"] = self.finish(schema["items"], item_path)
        return schema

    def _merge(self, first: Any, second: Any, path: str) -> Any:
        """A schema that allows whatever both allow."""
        if first is False or second is False:
            return False
        merged = {**first, **second}
        for key in first.keys() & second.keys():
            ours, theirs = first[key], second[key]
            if key == "properties":
                merged[key] = {
                    name: self._merge(ours.get(name, {}), theirs.get(name, {}), path)
                    for name in ours | theirs
                }
            elif key in ("items", "additionalProperties"):
                merged[key] = self._merge(ours, theirs, path)
            elif key == "anyOf" and any(one and _SHAPING_KEYWORDS & one.keys() for one in ours):
                self._budget.spend(path)
                merged[key] = [self._merge(one, {key: theirs}, path) for one in ours]
            elif key == _SOMETIMES_REQUIRED:
                merged[key] = (
                    ours
                    | theirs
                    | {name: _either([ours[name], theirs[name]]) for name in ours if name in theirs}
                )
            elif key == "required":
                merged[key] = list(dict.fromkeys([*ours, *theirs]))
            elif key == "enum":
                merged[key] = [value for value in ours if value in theirs]
            elif key == "type":
                sides = [
                    {*kinds, "integer"} if "number" in kinds else kinds
                    for kinds in map(_types, (first, second))
                ]
                declared = dict.fromkeys([*_types(first), *_types(second)])
                merged[key] = [kind for kind in declared if all(kind in side for side in sides)]
            elif key in ("minimum", "exclusiveMinimum", "minLength", "minItems"):
                merged[key] = max(ours, theirs)
            elif key in ("maximum", "exclusiveMaximum", "maxLength", "maxItems"):
                merged[key] = min(ours, theirs)
        return merged


def _types(schema: Document) -> list[str]:
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else declared


def _either(options: list[Any]) -> Any:
    """One field's schema, from each condition that requires it. One that gives it no type adds nothing."""
    typed = [option for option in options if option]
    return {"anyOf": typed} if typed else {}
