import os

import pytest
from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.localfilesystem import LocalFileSystem
from google.cloud import storage

from beam_llm.core.errors import BeamLLMError, ConfigurationError
from beam_llm.models import fetch_model, stage_model
from tests.models.folders import (
    MODULES,
    REPO,
    WEIGHT_BYTES,
    WEIGHTS,
    contents,
    fetch,
    options,
    resolve,
    write_model,
)


def blob(url):
    bucket, name = url.removeprefix("gs://").split("/", 1)
    return storage.Client().bucket(bucket).blob(name)


def upload(folder, url):
    for name, data in contents(folder).items():
        blob(f"{url}/{name}").upload_from_string(data)


def test_a_bucket_folder_is_fetched_without_its_neighbours(gcs, folder, tmp_path):
    upload(folder, f"{gcs}/m")
    (folder / "__init__.py").touch()
    blob(f"{gcs}/m/__init__.py").upload_from_string(b"")
    blob(f"{gcs}/m2.json").upload_from_string(b"{}")
    model = resolve(f"{gcs}/m/")
    assert model.identity.startswith(f"{gcs}/m@")
    assert not model.is_local
    assert contents(fetch_model(model, options(gcs))) == contents(folder)


def test_identity_follows_the_bytes_and_replaced_weights_are_never_served(gcs, folder):
    upload(folder, gcs)
    model = resolve(gcs)
    upload(folder, gcs)
    assert resolve(gcs).identity == model.identity
    blob(f"{gcs}/{WEIGHTS}").upload_from_string(bytes(WEIGHT_BYTES))
    assert resolve(gcs).identity != model.identity
    with pytest.raises(BeamLLMError, match=WEIGHTS):
        fetch_model(model, options(gcs))


def test_a_file_deleted_after_launch_is_named(gcs, folder):
    upload(folder, gcs)
    model = resolve(gcs)
    blob(f"{gcs}/{WEIGHTS}").delete()
    with pytest.raises(ConfigurationError, match=f"{WEIGHTS} was replaced or deleted"):
        fetch_model(model, options(gcs))


def test_missing_places_are_refused(gcs):
    with pytest.raises(ConfigurationError, match="missing or empty"):
        resolve(gcs)
    with pytest.raises(ConfigurationError, match='bucket "no-such-bucket" does not exist'):
        resolve("gs://no-such-bucket/m")
    with pytest.raises(ConfigurationError, match="cannot list"):
        resolve("nowhere://place/m")
    with pytest.raises(ConfigurationError, match="no credentials"):
        resolve("nowhere://user:secret@place/m")


def test_a_staged_model_is_the_same_model(gcs, folder):
    seen = []
    staged = stage_model(options(), gcs, lambda *both: seen.append(both))
    assert staged == resolve(gcs)
    assert contents(fetch(gcs)) == contents(folder)
    assert seen == sorted(seen)
    assert seen[-1] == (2 * staged.size_bytes, 2 * staged.size_bytes)
    # The generations are the same, so nothing was sent again.
    assert stage_model(options(), gcs).files == staged.files


def test_modules_survive_the_download_and_staging(gcs, hub, tmp_path):
    hub.add(REPO, folder := write_model(tmp_path / "embedder", MODULES))
    staged = stage_model(options(), gcs)
    assert contents(fetch()) == contents(fetch(gcs)) == contents(folder)
    assert stage_model(options(), gcs).files == staged.files


def test_a_half_staged_folder_is_not_a_model_and_can_be_finished(gcs, folder):
    def interrupt(done, total):
        if done > WEIGHT_BYTES:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage_model(options(folder), gcs, interrupt)
    with pytest.raises(ConfigurationError, match=r"no config\.json|missing or empty"):
        resolve(gcs)
    stage_model(options(folder), gcs)
    assert contents(fetch(gcs)) == contents(folder)


@pytest.mark.parametrize("changes", [{WEIGHTS: b"other"}, {WEIGHTS: None, "pytorch_model.bin": b"x"}])
def test_staging_leaves_another_model_alone(gcs, tmp_path, changes):
    other = stage_model(options(write_model(tmp_path / "other", changes)), gcs)
    with pytest.raises(ConfigurationError, match="holds another model"):
        stage_model(options(), gcs)
    assert resolve(gcs) == other


def test_staging_needs_a_bucket(tmp_path):
    with pytest.raises(ConfigurationError, match="gs://bucket"):
        stage_model(options(), str(tmp_path))


class MountedFileSystem(LocalFileSystem):
    """A file system of a user's own, which Beam finds by its scheme."""

    @classmethod
    def scheme(cls):
        return "mounted"

    def exists(self, path):
        return super().exists(path.removeprefix("mounted://"))

    def metadata(self, path):
        found = super().metadata(path.removeprefix("mounted://"))
        return FileMetadata(path, found.size_in_bytes, found.last_updated_in_seconds)

    def _list(self, prefix):
        for root, _, names in os.walk(prefix.removeprefix("mounted://")):
            yield from (self.metadata(f"mounted://{os.path.join(root, name)}") for name in names)

    def open(self, path, *args, **kwargs):
        return super().open(path.removeprefix("mounted://"), *args, **kwargs)


def test_any_beam_file_system_serves_and_a_change_is_noticed(folder, tmp_path):
    url = f"mounted://{folder}"
    model = resolve(url)
    assert contents(fetch(url)) == contents(folder)
    os.utime(folder / WEIGHTS, (1, 1))
    with pytest.raises(ConfigurationError, match="replaced after the job was launched"):
        fetch_model(model, options(url, model_cache_dir=tmp_path / "other"))
