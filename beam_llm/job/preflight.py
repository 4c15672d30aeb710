"""What the checks of a cloud project need to know of a job."""

import os
import re
from collections.abc import Mapping
from typing import Any

from beam_llm.connectors.bigquery import is_bigquery
from beam_llm.connectors.locations import stored_at
from beam_llm.dataflow.checks.project import Project
from beam_llm.dataflow.service import Service
from beam_llm.job.spec import JobSpec

_BUCKET = re.compile(r"(?:delta:)?gs://([^/]+)")
_OUTSIDE_GOOGLE = re.compile(r"(?:delta:)?(?:s3|hf)://")


def project_of(spec: JobSpec, beam_options: Mapping[str, Any], launcher_image: str | None = None) -> Project:
    """`beam_options` include the derived ones."""
    service = Service.of(beam_options)
    read = [spec.input_source, spec.output_table if spec.merges else None]
    written = [stored_at(spec.output_table, writing=True), spec.checkpoint_path, spec.report]
    written += map(beam_options.get, ("temp_location", "staging_location"))
    buckets = [found[1] for place in written if (found := _BUCKET.match(place or ""))]
    places = [str(stored_at(spec.input_source, writing=False)), *filter(None, written)]
    models = [spec.model_name, *(spec.adapters or {}).values()]
    return Project(
        service,
        service.sign_in(),
        {**beam_options, "streaming": spec.is_stream},
        buckets=list(dict.fromkeys(buckets)),
        secrets=[secret for secret in (spec.hf_token_secret, spec.api_key_secret) if secret],
        reads_bigquery=bool(spec.input_query) or any(is_bigquery(os.fspath(each or "")) for each in read),
        writes_bigquery=is_bigquery(spec.output_table),
        needs_internet=any(map(_OUTSIDE_GOOGLE.match, places))
        or not (spec.endpoint or all(model.startswith("gs://") for model in models)),
        launcher_image=launcher_image,
    )
