import random
import sys

import pytest

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.stores import buckets_for, lease
from beam_llm.core.stores import gcs as cloud_storage
from tests.support.engines import wait_until


@pytest.mark.parametrize("name", [lambda n: f"part-{n:05}", lambda n: f"{random.Random(n).random():.6f}é"])
def test_a_listing_of_many_pages_is_whole(gcs, monkeypatch, name):
    monkeypatch.setattr(cloud_storage, "_PAGE", 25)
    paths = sorted(f"{gcs}/{name(number)}" for number in range(35))
    for path in paths:
        storage.write(path, b"x")

    assert [file.path for file in storage.files_under(gcs)] == paths
    assert storage.all_exist(paths) and not storage.all_exist([*paths, f"{gcs}/other"])
    storage.remove_folder(gcs)
    assert not storage.has_files(gcs)


def test_names_are_not_taken_for_patterns_when_files_are_removed(gcs):
    for name in ("a[1]", "a1", "a*"):
        storage.write(f"{gcs}/{name}", b"x")
    storage.remove(f"{gcs}/a[1]", f"{gcs}/a*", f"{gcs}/absent")

    assert storage.match(gcs) == [storage.stat(f"{gcs}/a1")]


def check_conditional_writes(folder):
    store, path = buckets_for(folder), f"{folder}/file"
    first = store.write_if(path, b"1", None)
    assert store.write_if(path, b"2", None) is None
    second = store.write_if(path, b"3", first)
    assert store.write_if(path, b"4", first) is None
    storage.write(f"{folder}/source", b"5")
    source = storage.stat(f"{folder}/source")
    assert not store.copy_if(source, path, None) and not store.copy_if(source, path, first)
    assert storage.read(path) == b"3"
    assert store.copy_if(source, path, second) and storage.read(path) == b"5"


def test_a_conditional_write_needs_the_current_version(gcs):
    check_conditional_writes(gcs)


def test_a_lease_is_renewed_while_it_is_held_and_then_removed(gcs, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECS", 0.01)
    with storage.locked(path := f"{gcs}/lock") as confirm:
        first = storage.read(path)
        wait_until(lambda: storage.read(path) != first)
        confirm()
    assert not storage.has_files(gcs)


def test_a_process_keeps_one_client(gcs):
    assert buckets_for(gcs) is buckets_for(f"{gcs}/other")


def test_s3_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "beam_llm.core.stores.s3", raising=False)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ConfigurationError, match="extra `s3`"):
        storage.stat("s3://bucket/file")
