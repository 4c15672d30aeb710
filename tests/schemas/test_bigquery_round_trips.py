"""Random answers survive BigQuery: many through the load format, and some through a real load."""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
from hypothesis import Phase, given, settings

from beam_llm.connectors.base import Write
from beam_llm.connectors.bigquery import BigQuerySink, BigQuerySource, to_bigquery_schema
from beam_llm.connectors.bigquery.values import encode_record, fit_bigquery
from beam_llm.core.row import Row
from beam_llm.schemas import compile_schema
from tests.connectors.support import rows_in, stage
from tests.schemas.strategies import TYPED_VALUES, answer

READERS = {
    "INTEGER": int,
    "FLOAT": float,
    "NUMERIC": Decimal,
    "DATE": datetime.date.fromisoformat,
    "TIME": datetime.time.fromisoformat,
    "TIMESTAMP": datetime.datetime.fromisoformat,
    "DATETIME": datetime.datetime.fromisoformat,
}


def parsed(arrow_type, value):
    """The value as it comes out of a model's answer under the type's JSON Schema."""
    return compile_schema(compile_schema(arrow_type).prompt_text).parse(answer(value, arrow_type))


def as_stored(value, arrow_type):
    """BigQuery has no maps, and no arrays directly within arrays."""
    if pa.types.is_struct(arrow_type):
        return {field.name: as_stored(value[field.name], field.type) for field in arrow_type}
    if pa.types.is_map(arrow_type):
        return [{"key": key, "value": as_stored(item, arrow_type.item_type)} for key, item in value]
    if pa.types.is_list(arrow_type):
        inner = arrow_type.value_type
        items = [as_stored(item, inner) for item in value]
        return (
            [{"items": item} for item in items]
            if pa.types.is_list(inner) or pa.types.is_map(inner)
            else items
        )
    return value


def read_record(record, fields):
    """Reads a line of a load file by BigQuery's schema alone."""

    def read(cell, field):
        if field.field_type == "RECORD":
            return read_record(cell, field.fields)
        return READERS.get(field.field_type, lambda same: same)(cell)

    assert list(record) == [field.name for field in fields]
    return {
        f.name: [read(cell, f) for cell in record[f.name]]
        if f.mode == "REPEATED"
        else read(record[f.name], f)
        for f in fields
    }


@settings(max_examples=100)
@given(TYPED_VALUES)
def test_an_answer_survives_the_load_format(typed):
    arrow_type, value = typed
    schema, row = pa.schema({"v": arrow_type}), {"v": parsed(arrow_type, value)}
    assert fit_bigquery(row, schema) == {}
    line = json.dumps(encode_record(row, schema), allow_nan=False)
    assert read_record(json.loads(line), to_bigquery_schema(schema)) == {"v": as_stored(value, arrow_type)}


def test_answers_survive_a_load_and_a_read(bigquery, gcs):
    columns = {}

    # A load takes seconds, so each example is a column of one table.
    @settings(max_examples=40, phases=[Phase.generate])
    @given(TYPED_VALUES)
    def add_column(typed):
        columns[f"c{len(columns)}"] = typed

    add_column()
    schema = pa.schema({name: arrow_type for name, (arrow_type, _) in columns.items()})
    row = Row({name: parsed(*typed) for name, typed in columns.items()})
    sink = BigQuerySink(bigquery.location("answers"), temp_location=gcs)
    write = Write(schema, "overwrite", token="run", attempt="a1")
    assert sink.fit(row.values, write) == {}
    sink.commit(stage(sink, write, [row.values]), write)

    [back] = rows_in(BigQuerySource(bigquery.location("answers")).blocks())
    assert back.values == {
        name: as_stored(value, arrow_type) for name, (arrow_type, value) in columns.items()
    }
