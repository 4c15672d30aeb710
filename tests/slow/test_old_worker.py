import os
import subprocess
import sys

from apache_beam.portability.api import beam_runner_api_pb2

import beam_llm
from beam_llm.core import storage
from tests.dataflow.support import cloud, project, shared_inputs

__all__ = ["cloud", "project", "shared_inputs"]

RUN_STEP = """
import sys
from apache_beam.internal import pickler
list(pickler.loads(sys.stdin.buffer.read())[0].process(b""))
"""


def test_a_worker_that_lacks_the_version_check_still_names_its_version(cloud, tmp_path):
    staged = cloud.describe().environment.sdk_pipeline_options["options"]["pipelineUrl"]
    steps = beam_runner_api_pb2.Pipeline.FromString(storage.read(staged)).components.transforms.values()
    (step,) = [each for each in steps if each.unique_name == "CheckWorkerVersion/Alone"]
    (tmp_path / "beam_llm/core").mkdir(parents=True)
    (tmp_path / "beam_llm/__init__.py").touch()
    (tmp_path / "beam_llm/core/errors.py").write_text("class ConfigurationError(Exception): ...")

    worker = subprocess.run(
        [sys.executable, "-c", RUN_STEP],
        input=beam_runner_api_pb2.ParDoPayload.FromString(step.spec.payload).do_fn.payload,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": ""},
        capture_output=True,
    )
    assert (
        f"have beam-llm 0.1.0, and the job was launched from {beam_llm.__version__}" in worker.stderr.decode()
    )
