"""The rules of `connectors/merge.py` as one MERGE statement."""

from google.cloud.bigquery import SchemaField, Table

from beam_llm.connectors.base import Write
from beam_llm.connectors.merge import ANSWER_DIGITS, Answer, Merge

_DELETES = "beam_llm_deletes"


def merge_statement(table: Table, staging: Table, write: Write) -> str:
    """`table` must have every column of the write."""
    assert write.merge
    merge, fields = write.merge, {field.name.lower(): field for field in table.schema}
    values = _values(merge, fields, write.schema.names, staging)
    on = " AND ".join(f"{_stored(key)} = {_staged(key)}" for key in merge.keys)
    head = f"MERGE INTO `{table.reference}` AS stored_row USING"
    if merge.only_errors:
        failed = " OR ".join(f"{_stored(answer.error)} IS NOT NULL" for answer in merge.answers)
        updates = ", ".join(f"{_quoted(name)} = {value}" for name, value in values.items())
        return (
            f"{head} `{staging.reference}` AS staged_row ON {on}\n"
            f"WHEN MATCHED AND ({failed}) THEN UPDATE SET {updates}"
        )

    # An append may have left a key several times, and an UPDATE would leave it so. Each row comes
    # twice instead: once to delete all rows that have its key, and once to be inserted.
    keys = ", ".join(map(_stored, merge.keys))
    good = " + ".join(f"IF({_is_good(answer, fields)}, 1, 0)" for answer in merge.answers)
    selected = ", ".join(f"{value} AS {_quoted(name)}" for name, value in values.items())
    return f"""{head} (
  SELECT {selected}, {_DELETES}
  FROM `{staging.reference}` AS staged_row
  LEFT JOIN (
    SELECT * FROM `{table.reference}` AS stored_row WHERE TRUE
    QUALIFY ROW_NUMBER() OVER (PARTITION BY {keys} ORDER BY {good} DESC) = 1
  ) AS stored_row ON {on}
  CROSS JOIN UNNEST([TRUE, FALSE]) AS {_DELETES}
) AS staged_row ON {on} AND staged_row.{_DELETES}
WHEN MATCHED THEN DELETE
WHEN NOT MATCHED AND NOT staged_row.{_DELETES} THEN
  INSERT ({", ".join(map(_quoted, values))}) VALUES ({", ".join(map(_staged, values))})"""


def _values(merge: Merge, fields: dict[str, SchemaField], names: list[str], staging: Table) -> dict[str, str]:
    """The expression for each of the table's columns."""
    values = {lower: _stored(field.name) for lower, field in fields.items()}
    for field in staging.schema:
        if field.default_value_expression and (name := field.name.lower()) in values:
            values[name] = f"IF({_stored(merge.keys[0])} IS NULL, {_staged(field.name)}, {values[name]})"
    values |= {name.lower(): _staged(name) for name in names}
    staged = {field.name.lower() for field in staging.schema}
    for answer in merge.answers:
        for name in (name for name in answer.columns if name.lower() in staged and name.lower() in fields):
            keeps = f"{_staged(answer.error)} IS NOT NULL AND {_is_good(answer, fields)}"
            if name == answer.fingerprint:
                old, new = (f"SUBSTR({side(name)}, 1, {ANSWER_DIGITS})" for side in (_stored, _staged))
                keeps += f" AND IFNULL({old} != {new}, TRUE)"
            values[name.lower()] = f"IF({keeps}, {_stored(name)}, {_staged(name)})"
    return {fields[lower].name: value for lower, value in values.items()}


def _is_good(answer: Answer, fields: dict[str, SchemaField]) -> str:
    # A query reads an array that was never set as an empty one.
    was_asked = " OR ".join(
        f"IFNULL(ARRAY_LENGTH({_stored(name)}), 0) > 0"
        if fields[name.lower()].mode == "REPEATED"
        else f"{_stored(name)} IS NOT NULL"
        for name in answer.columns
        if name.lower() in fields and name != answer.error
    )
    return f"({_stored(answer.error)} IS NULL AND ({was_asked}))"


def _stored(name: str) -> str:
    return f"stored_row.{_quoted(name)}"


def _staged(name: str) -> str:
    return f"staged_row.{_quoted(name)}"


def _quoted(name: str) -> str:
    """BigQuery allows no backtick or backslash in a column's name."""
    return f"`{name}`"
