"""One engine, which serves SmolVLM from a Hub on loopback."""

import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download

from benchmarks.servers import serve
from tests.real.conftest import vllm  # noqa: F401
from tests.support.hub import Hub
from tests.support.images import square
from tests.support.jobs import read_jsonl, run_job

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/label_images.py"))


@pytest.fixture(scope="module")
def engine(vllm, tmp_path_factory):  # noqa: F811
    """The options that, with the example's own, share the running server."""
    folder, model = tmp_path_factory.mktemp("smolvlm"), EXAMPLE["MODEL"]
    files = Path(hf_hub_download(model, "model.safetensors", local_files_only=True)).parent
    options = {
        "vllm_executable": vllm,
        "model_cache_dir": str(folder / "models"),
        "env_vars": {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"},
    }
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.add(model, files)
        hub.use(patch, folder)
        with serve(model, **EXAMPLE["ENGINE"], **options):
            yield options


def test_it_tells_a_red_square_from_a_blue_one(engine, tmp_path):
    images = {
        "red": square("red", 64),
        "blue": square("blue", 64, "JPEG"),
        "cut off": square("red", 999)[:200],
    }
    table = pa.table({"id": list(images), "image": [{"bytes": data, "path": ""} for data in images.values()]})
    pq.write_table(table, tmp_path / "in.parquet")
    options = {
        "image_columns": "image",
        "prompt_template": "What colour is this image?",
        "max_new_tokens": 12,
    }
    run_job(
        tmp_path / "in.parquet",
        tmp_path / "out.jsonl",
        EXAMPLE["MODEL"],
        **EXAMPLE["ENGINE"],
        **engine,
        **options,
    )

    rows = {row["id"]: row for row in read_jsonl(tmp_path / "out.jsonl")}
    red, blue = (rows[name]["model_output"].lower() for name in ("red", "blue"))
    assert ("red" in red, "blue" in red, "red" in blue, "blue" in blue) == (True, False, False, True)
    assert rows["cut off"]["model_output_error"].startswith("rejected: Failed to load image")


def test_the_labelling_example_computes_each_image_once(engine, tmp_path):
    EXAMPLE["main"](tmp_path / "out.jsonl", **engine)

    rows = read_jsonl(tmp_path / "out.jsonl")
    assert {row["file"]: (row["colour"], row["shape"]) for row in rows} == {
        "1.png": ("Red", "Square"),
        "2.png": ("Blue", "Circle"),
        "3.png": ("Green", "Triangle"),
    }
    assert all(max(row["colour_cached_tokens"], row["shape_cached_tokens"]) >= 64 for row in rows)
