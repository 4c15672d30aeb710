from pathlib import Path

LOCK = Path(__file__).parents[2] / "docker/requirements.lock"


def test_the_images_can_fetch_a_registry_model_from_s3_or_azure():
    """`make lint` checks that the lock is what the extras resolve to."""
    locked = {line.partition("==")[0] for line in LOCK.read_text().splitlines()}

    assert locked >= {"boto3", "azure-identity", "azure-storage-blob", "azure-storage-file-datalake"}
