import json

import pytest

from beam_llm import ConfigurationError
from beam_llm.core import storage
from beam_llm.models import stage_model
from tests.dataflow.test_templates import launcher, template  # noqa: F401
from tests.models.folders import options
from tests.support.adapters import write_adapter
from tests.support.batch_files import BATCH, line


def test_an_adapter_on_this_machine_is_refused(cloud, tmp_path):
    with pytest.raises(ConfigurationError, match=r'adapter "legal": .* cannot reach\. Run `beam-llm stage'):
        cloud.describe(adapters={"legal": write_adapter(tmp_path / "legal")})


def test_a_template_takes_a_batch_file_and_staged_adapters(template, cloud, dataflow, launcher, tmp_path):  # noqa: F811
    stage_model(options(write_adapter(tmp_path / "legal")), staged := f"{cloud.root}/legal")
    storage.write(source := f"{cloud.root}/batch.jsonl", json.dumps(line("a", "Q", model="legal")).encode())
    cloud.launch(runner=None, template=template, input_source=source, adapters={"legal": staged}, **BATCH)

    assert json.loads(dataflow.launch.parameters["adapters"]) == {"legal": staged}
    assert launcher(**dataflow.launch.parameters, dataflow_endpoint=None) == 0
    assert cloud.described().environment.worker_pools
