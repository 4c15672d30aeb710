"""An output of each kind, read back by a library that is not ours."""

import csv
import gzip
import json

import pyarrow.parquet as pq

from tests.support.jobs import read_delta, run_job, write_jsonl
from tests.support.stand_in import error, prompt_text

PROMPTS = {"short": {"prompt_template": "S {{ title }}"}, "long": {"prompt_template": "L {{ body }}"}}


def numbered(count, start=0, **more):
    return [{"id": number, "prompt": f"row {number}", **more} for number in range(start, start + count)]


class Output:
    """`kind` is "delta", "bigquery" or a file's ending."""

    def __init__(self, kind, request):
        self.kind, self.server = kind, request.getfixturevalue("server")
        self.folder, self._options = request.getfixturevalue("tmp_path"), {}
        self.path = self.folder / f"out.{kind}"
        self.location = f"delta:{self.path}" if kind == "delta" else str(self.path)
        if kind == "bigquery":
            self.bigquery = request.getfixturevalue("bigquery")
            self.location = self.bigquery.location("out")
            self._options = {"temp_location": request.getfixturevalue("gcs")}

    def run(self, rows, failing=(), **options):
        """The job's report. The server refuses the prompts in `failing`. None leaves it as it is."""
        self.server.requests.clear()
        if failing is not None:
            self.server.intercept = lambda body, _: error(400, "no") if prompt_text(body) in failing else None
        source = write_jsonl(self.folder / "in.jsonl", rows) if isinstance(rows, list) else rows
        return run_job(
            source, self.location, endpoint=self.server.url, pipeline_options=self._options, **options
        )

    def merge(self, rows, failing=(), **options):
        return self.run(rows, failing, **{"table_operation": "merge", "pk_column": "id", **options})

    @property
    def sent(self):
        """The last job's prompts, without the one by which it tells a refused row from a broken server."""
        return sorted(prompt for prompt in self.server.prompts if prompt != "Hi")

    def rows(self):
        if self.kind == "bigquery":
            return self.bigquery.rows("out")
        if self.kind == "delta":
            return read_delta(self.path)
        if self.kind == "parquet":
            return pq.read_table(self.path).to_pylist()
        with (gzip.open if self.kind.endswith(".gz") else open)(self.path, "rt", newline="") as file:
            if self.kind.startswith(("csv", "tsv")):
                rows = csv.DictReader(file, delimiter="\t" if self.kind.startswith("tsv") else ",")
                return [{name: cell or None for name, cell in row.items()} for row in rows]
            return json.load(file) if self.kind == "json" else list(map(json.loads, file))

    def by_id(self):
        """Fails unless each key is there once."""
        rows = [row for row in self.rows() if row["id"] is not None]
        found = {int(row["id"]): row for row in rows}
        assert len(found) == len(rows)
        return found
