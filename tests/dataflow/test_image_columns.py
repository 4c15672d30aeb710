import pytest

from beam_llm import ConfigurationError
from beam_llm.core import storage
from tests.dataflow.test_templates import launcher  # noqa: F401
from tests.planning.support import word_model


def test_a_template_takes_images_from_a_bucket_and_cuts_long_rows(launcher, cloud, tmp_path, capsys):  # noqa: F811
    for file in word_model(tmp_path / "vision", {"preprocessor_config.json": {}}).iterdir():
        storage.write(f"{cloud.root}/vision/{file.name}", file.read_bytes())
    prompts = '{"seen": {"image_columns": "prompt"}, "read": {"truncate_column": "prompt"}}'
    job = {"model_name": f"{cloud.root}/vision", "prompts": prompts, "image_root": f"{cloud.root}/photos"}

    assert launcher(**job) == 0
    assert cloud.described().environment.worker_pools
    assert launcher(**job, image_hosts="localhost") == 2
    assert "does not allow image_hosts" in capsys.readouterr().err


def test_workers_cannot_reach_a_local_image_root(cloud, tmp_path):
    with pytest.raises(ConfigurationError, match=r"image_root: .* is on this machine"):
        cloud.launch(image_columns="prompt", image_root=tmp_path)
