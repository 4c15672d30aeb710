"""Random JSON Schemas from a seed: valid ones with an answer that they allow, and damaged ones."""

import copy
import random

DRAFTS = {
    None: None,
    "OpenAPI": None,
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
NAMES = ["a", "b", "type", "enum", "$ref", "id", "properties", "nullable", "pattern", "", "a/b~", 'é "\n']
SCALARS = [
    ({"type": "string", "minLength": 1, "maxLength": 9}, 'a "b"\n'),
    ({"type": "string", "pattern": "^[^\n\r]+$"}, "one line"),
    ({"type": "string", "pattern": '^a\n"b"\\\\$'}, 'a\n"b"\\'),
    ({"type": "string", "pattern": r"^\W\d{2}$"}, "é12"),
    ({"type": "string", "pattern": "^{[]x]}$"}, "{]}"),
    ({"type": "string", "pattern": "(?<!x)b"}, "abc"),
    ({"type": "string", "format": "date"}, "2024-02-29"),
    ({"type": "string", "format": "phone"}, "555"),
    ({"type": "number", "multipleOf": 0.01}, 19.99),
    ({"type": "number", "minimum": -1e300, "maximum": 0.5}, -1e200),
    ({"type": "integer", "format": "int32", "multipleOf": 0.1}, 7),
    ({"type": "integer", "enum": [1.0, 2]}, 1),
    ({"type": ["boolean", "null"]}, None),
    ({"enum": ["a", 1, None, [1], {"b": 2}]}, {"b": 2}),
    ({"not": {"type": "string"}, "type": "boolean"}, True),
    ({}, [{"any": 1.5}]),
]
_KEYWORDS = """
    $schema $id id $ref $anchor $dynamicRef $defs definitions type enum const format pattern nullable
    properties patternProperties additionalProperties propertyNames required dependencies dependentSchemas
    dependentRequired minProperties maxProperties unevaluatedProperties items prefixItems additionalItems
    contains minItems maxItems uniqueItems allOf anyOf oneOf not if then else minimum maximum multipleOf
    exclusiveMinimum exclusiveMaximum minLength maxLength precision scale schema parameters elementType
"""
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2.0, 0.5, 1e300, 10**30, [], {}, [{}], [False], ["a"], [10**30], [[]]),
    *(
        "",
        "#",
        "#a",
        "#/type/x",
        "#/properties",
        "#/$defs/d0",
        "http://[",
        "other.json",
        "(",
        "a{99999999999}",
    ),
    *("http://127.0.0.1:9/s", "string", "integer", "object", "array", "null", "decimal", "date", "(?i)a"),
    *({"a": False}, {"a": ["b"]}, {"a": {}, "(?i)b": {}}, {"$ref": "#"}, {"type": "integer"}, {"$id": 1}),
    *({"a": {"required": ["z"]}}, {"required": ["z"]}, [{"type": "string"}, True], ["array", "object"]),
]


def valid(seed):
    """A schema, and an answer that it allows."""
    rng = random.Random(seed)
    draft, definitions = rng.choice(list(DRAFTS)), {}
    is_old = draft in (4, 6, 7, "OpenAPI")
    home = "definitions" if is_old else "$defs"

    def record(depth):
        fields = {name: part(depth + 1) for name in rng.sample(NAMES, rng.randint(1, 3))}
        schema = {"type": "object", "properties": {name: inner for name, (inner, _) in fields.items()}}
        return schema | {"required": list(fields)}, {name: value for name, (_, value) in fields.items()}

    def part(depth):
        kind = rng.randrange(12) if depth < 3 else 0
        if kind < 2:
            return copy.deepcopy(rng.choice(SCALARS))
        if kind == 2:
            bound = {"minimum": 1, "exclusiveMinimum": True if draft in (4, "OpenAPI") else 1}
            return {"type": "number", **bound}, 1.5
        if kind < 5:
            return record(depth)
        if kind == 5:
            schema, value = record(depth)
            inner, extra = part(depth + 1)
            rule = {"properties": {"extra": inner}, "required": ["extra"]}
            if draft in (7, 2019, 2020) and rng.random() < 0.5:
                return schema | {"if": True, "then": rule}, value | {"extra": extra}
            keyword = "dependencies" if is_old else "dependentSchemas"
            return schema | {keyword: {next(iter(value)): rule}}, value | {"extra": extra}
        schema, value = part(depth + 1)
        if kind == 6:
            return {"type": "array", "items": schema, "maxItems": 10**30}, [value]
        if kind == 7:
            first, rest = ("prefixItems", "items") if draft == 2020 else ("items", "additionalItems")
            return {"type": "array", first: [schema, {}], rest: False, "maxItems": 1}, [value]
        if kind == 8:
            return {"type": "object", "additionalProperties": schema}, {"key": value}
        if kind == 9:
            name = f"d{len(definitions)}"
            definitions[name] = schema
            return {"$ref": f"#/{home}/{name}"}, value
        if kind == 10:
            return {"allOf": [schema], "nullable": True}, rng.choice([None, value])
        return {"anyOf": [part(depth + 1)[0], schema]}, value

    schema, value = part(0)
    header = {"$schema": DRAFTS[draft]} if DRAFTS[draft] else {}
    return {"allOf": [schema], home: definitions, **header}, value


def damaged(seed):
    """A valid schema with a few keywords set to odd values, and the answer that it had."""
    schema, value = valid(seed)
    rng = random.Random(seed)
    for _ in range(rng.randint(1, 3)):
        rng.choice(_objects(schema))[rng.choice(_KEYWORDS.split())] = copy.deepcopy(rng.choice(ODD_VALUES))
    return schema, value


def _objects(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for member in members for found in _objects(member)]
