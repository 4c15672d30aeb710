import random

import pytest

from beam_llm.core import object_stores, storage


@pytest.mark.parametrize("name", [lambda n: f"part-{n:05}", lambda n: f"{random.Random(n).random():.6f}é"])
def test_a_listing_of_many_pages_is_whole(gcs, monkeypatch, name):
    monkeypatch.setattr(object_stores, "_PAGE", 25)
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
