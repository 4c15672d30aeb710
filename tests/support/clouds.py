"""Keeps Amazon's and Databricks' libraries away from a contributor's accounts, and on loopback."""

import os

from tests.support.google_site.google_pins import NOWHERE


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith(("AWS_", "DATABRICKS_")):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{NOWHERE}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        DATABRICKS_CONFIG_FILE=os.devnull,
    )
