"""Real tables, made and read back with delta-rs itself."""

import base64
import json
import struct
from pathlib import Path

import pyarrow as pa
from apache_beam.transforms.window import GlobalWindow
from deltalake import DeltaTable

from beam_llm.connectors.delta.writer import WriteFiles
from beam_llm.core.block import to_blocks
from beam_llm.core.row import Row
from tests.connectors import support

IDS = pa.schema({"id": pa.int64(), "team": pa.string()})


def numbered(start, stop, team="billing"):
    return [{"id": number, "team": team} for number in range(start, stop)]


def table_rows(path, version=None, predicate=None):
    return support.by_id(pa.table(DeltaTable(path, version=version).scan(predicate=predicate)).to_pylist())


def data_files(path):
    return {file for file in Path(path).rglob("*.parquet") if "_delta_log" not in file.parts}


def new_write(schema=IDS, *args, **options):
    return support.new_write(schema, *args, **options)


def run_bundle(sink, write, rows, **options):
    """Stages `rows` as one bundle does, for tests that need many writes or a retry."""
    writer = WriteFiles(sink.root, sink.layout(write), **options)
    writer.start_bundle()
    blocks = to_blocks(map(Row, rows), write.schema)
    outputs = [out for block in blocks for out in writer.process(block, write.attempt, GlobalWindow())]
    return [output.value for output in [*outputs, *writer.finish_bundle()]]


def write_rows(sink, write, rows):
    sink.check(write)
    sink.commit(run_bundle(sink, write, rows), write)
    sink.clean_up(write)


def log_actions(path, kind):
    entries = sorted(Path(path, "_delta_log").glob("*.json"))
    actions = [json.loads(line) for entry in entries for line in entry.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def commit_actions(path, *actions):
    """Adds a log entry by hand, for what Spark writes and delta-rs does not."""
    entry = Path(path, "_delta_log", f"{DeltaTable(path).version() + 1:020}.json")
    entry.write_text("\n".join(map(json.dumps, actions)))


def edit_fields(path, edit):
    """Commits the table's schema as `edit` leaves its list of fields."""
    metadata = log_actions(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    edit(schema["fields"])
    commit_actions(path, {"metaData": {**metadata, "schemaString": json.dumps(schema)}})


def delete_by_vector(path, positions):
    """Marks rows of the table's first file as deleted, with an inline deletion vector."""
    roaring = struct.pack(f"<IIHHI{len(positions)}H", 12346, 1, 0, len(positions) - 1, 16, *positions)
    vector = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    b85 = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
    descriptor = {
        "storageType": "i",
        "pathOrInlineDv": base64.b85encode(vector, pad=True).decode().translate(str.maketrans(b85, z85)),
        "sizeInBytes": len(vector),
        "cardinality": len(positions),
    }
    add = log_actions(path, "add")[0]
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": add["modificationTime"]}
    commit_actions(path, {"remove": remove}, {"add": {**add, "deletionVector": descriptor}})
