import json
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from filelock import FileLock
from huggingface_hub import constants

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.models import fetch_model
from tests.models.folders import REPO, WEIGHT_BYTES, WEIGHTS, contents, fetch, options, resolve, write_model

# Says when it is about to fetch, and then where the model is.
FETCH = """
from tests.models.folders import fetch_model, options, resolve
model = resolve()
print(flush=True)
print(fetch_model(model, options()))
"""


def start_fetch():
    return subprocess.Popen([sys.executable, "-c", FETCH], stdout=subprocess.PIPE, text=True)


def test_progress_is_reported_within_a_file(hub, folder):
    model, seen = resolve(), []
    hub.faults[WEIGHTS] = ["stall"]

    def on_progress(done, total):
        seen.append((done, total))
        if done > WEIGHT_BYTES / 3:
            hub.release.set()

    assert contents(fetch_model(model, options(), on_progress=on_progress)) == contents(folder)
    assert hub.sent[WEIGHTS] == WEIGHT_BYTES
    assert any(WEIGHT_BYTES / 3 < done < WEIGHT_BYTES for done, _ in seen)
    assert seen == sorted(seen)
    assert seen[-1] == (model.size_bytes, model.size_bytes)


def test_files_come_in_parallel(hub, tmp_path):
    shards = {f"{number}.safetensors": bytes([number]) * 9000 for number in range(3)}
    hub.add(REPO, folder := write_model(tmp_path / "sharded", {WEIGHTS: None, **shards}))
    hub.faults = {name: ["stall"] for name in shards}

    def release_once_all_have_started(done, total):
        if not any(hub.faults.values()):
            hub.release.set()

    path = fetch_model(resolve(), options(download_workers=3), on_progress=release_once_all_have_started)
    assert contents(path) == contents(folder)


def test_four_processes_cause_one_download(hub, folder):
    hub.faults[WEIGHTS] = ["stall"]
    processes = [start_fetch() for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    hub.release.set()
    paths = {process.communicate()[0].strip() for process in processes}
    assert paths == {str(fetch())}
    assert hub.sent[WEIGHTS] == WEIGHT_BYTES
    assert contents(fetch()) == contents(folder)


def test_a_killed_download_is_not_served_and_its_finished_files_are_kept(hub, folder, cache):
    hub.faults[WEIGHTS] = ["stall"]
    with start_fetch() as process:
        while not (hub.stalled.is_set() and list(cache.glob("*/model.partial/tokenizer.json"))):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not list(cache.glob("*/model"))
    assert contents(fetch()) == contents(folder)
    assert hub.sent["tokenizer.json"] == (folder / "tokenizer.json").stat().st_size
    assert not list(cache.glob("*/model.tmp"))


@pytest.mark.parametrize("faults", [["corrupt"], ["drop"] * 6, [503, 500], ["drop", 503], [429]])
def test_a_transient_fault_is_retried(hub, folder, faults):
    hub.faults[WEIGHTS] = list(faults)
    assert contents(fetch()) == contents(folder)
    # A dropped connection loses only the chunk that it was in.
    lost = hub.sent[WEIGHTS] - WEIGHT_BYTES * (2 if "corrupt" in faults else 1)
    assert 0 <= lost <= faults.count("drop") * constants.DOWNLOAD_CHUNK_SIZE


@pytest.mark.parametrize(("fault", "message"), [("corrupt", "is corrupt"), (503, "could not download.*503")])
def test_a_lasting_fault_fails_and_publishes_nothing(hub, cache, fault, message):
    hub.faults[WEIGHTS] = [fault] * 100
    with pytest.raises(EngineError, match=message) as caught:
        fetch()
    assert "Signature" not in str(caught.value)
    assert not list(cache.glob("*/model")) + list(cache.rglob(WEIGHTS))


def test_a_corrupt_config_is_noticed_at_launch(hub):
    hub.faults["config.json"] = ["corrupt"] * 2
    with pytest.raises(EngineError, match=r"config\.json is corrupt"):
        resolve()


def test_a_download_that_hangs_times_out_and_can_be_tried_again(hub, folder):
    hub.faults[WEIGHTS] = ["stall"]
    with pytest.raises(EngineError, match="download_timeout_secs"):
        fetch(download_timeout_secs=0.5)
    hub.release.set()
    assert contents(fetch()) == contents(folder)


def test_a_download_stops_once_it_has_timed_out(hub, cache, tmp_path):
    size = 48 << 20  # Its second half is more than the sockets' buffers hold.
    hub.add(REPO, write_model(tmp_path / "large", {WEIGHTS: bytes(size)}))
    model, before = resolve(), set(threading.enumerate())
    hub.faults[WEIGHTS] = ["stall"]
    with pytest.raises(EngineError, match="download_timeout_secs"):
        fetch_model(model, options(download_timeout_secs=0.5))
    hub.release.set()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert hub.sent[WEIGHTS] < size
    assert not list(cache.glob("*/model.tmp")) + list(cache.rglob(WEIGHTS))


def test_the_wait_for_another_download_times_out():
    path = fetch()
    shutil.rmtree(path)
    with FileLock(path.with_suffix(".lock")), pytest.raises(EngineError, match="download_timeout_secs"):
        fetch(download_timeout_secs=0.1)


@pytest.mark.parametrize(
    "damage",
    [os.remove, lambda path: os.truncate(path, 9), lambda path: path.write_bytes(bytes(WEIGHT_BYTES))],
)
def test_a_file_damaged_in_the_cache_is_the_only_one_fetched_again(hub, folder, damage):
    model = resolve()
    damage(fetch() / WEIGHTS)
    hub.sent.clear()
    assert contents(fetch_model(model, options())) == contents(folder)
    assert hub.sent == {WEIGHTS: WEIGHT_BYTES}


def test_a_copied_cache_serves_without_the_network(hub, folder, cache, tmp_path):
    fetch()
    shutil.copytree(cache.parent, tmp_path / "image", copy_function=shutil.copyfile)
    hub.close()
    path = fetch(model_cache_dir=tmp_path / "image")
    assert path.is_relative_to(tmp_path / "image")
    assert contents(path) == contents(folder)


def test_tokenizer_only_leaves_the_weights_and_its_files_are_reused(hub, folder):
    model = resolve()
    path = fetch_model(model, options(), tokenizer_only=True)
    assert contents(path) == {name: data for name, data in contents(folder).items() if name != WEIGHTS}
    assert hub.sent[WEIGHTS] == 0
    hub.sent.clear()
    assert contents(fetch_model(model, options())) == contents(folder)
    assert hub.sent == {WEIGHTS: WEIGHT_BYTES}


def test_a_model_larger_than_the_disk_is_refused_before_any_transfer(hub, cache, tmp_path):
    ((_, entry),) = [files[WEIGHTS] for files in hub.repos["acme/tiny"].commits.values()]
    entry["size"] = shutil.disk_usage(tmp_path).total + 1
    with pytest.raises(ConfigurationError, match=r"GB free.*model_cache_dir"):
        fetch()
    assert hub.sent[WEIGHTS] == 0


@pytest.mark.parametrize("place", ["gs://test-bucket/cache", "{folder}/config.json"])
def test_an_unusable_cache_names_its_option(folder, place):
    with pytest.raises(ConfigurationError, match="model_cache_dir"):
        fetch(model_cache_dir=place.format(folder=folder))


def test_the_layout_is_the_documented_one(cache):
    """A later release must find these same names, or every machine downloads its models again."""
    model, path = resolve(), fetch()
    assert path == cache / "hf-acme-tiny-0f23e9ef5c8f5c7e" / "model"
    pointer = json.loads((cache / "names" / "4f65d4776628cae4.json").read_text())
    assert pointer == {"name": "hf:acme/tiny@main", "entry": path.parent.name}
    receipt = json.loads(path.with_suffix(".json").read_text())
    assert receipt["identity"] == model.identity
    assert receipt["files"][0].keys() == {"name", "size", "location", "checksum", "version"}
    assert receipt["mtimes_ns"] == {file.name: file.stat().st_mtime_ns for file in path.iterdir()}
