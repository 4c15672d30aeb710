"""Row access policies, which BigQuery drops from a table that a copy job overwrites."""

import contextlib

from google.api_core.exceptions import Forbidden, GoogleAPICallError, NotFound
from google.cloud import bigquery

from beam_llm.connectors.bigquery.names import table_id
from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError


def refuse_to_drop_policies(client: bigquery.Client, table: bigquery.TableReference) -> None:
    if _has_policies(client, table):
        raise ConfigurationError(
            f"{table_id(table)} has row access policies. An overwrite would remove them, and show every "
            'row to every reader. Use table_operation="append", write to another table, or drop the policies.'
        )


def _has_policies(client: bigquery.Client, table: bigquery.TableReference) -> bool:
    try:
        # Google's client has no method for this.
        page = client._call_api(bigquery.DEFAULT_RETRY, method="GET", path=f"{table.path}/rowAccessPolicies")
    except NotFound:
        return False
    except Forbidden:
        return _filters_a_query(client, table)
    return bool(page.get("rowAccessPolicies"))


def _filters_a_query(client: bigquery.Client, table: bigquery.TableReference) -> bool:
    """For an account that may write the table but not list its policies, as a Data Editor."""
    with contextlib.suppress(GoogleAPICallError):
        job = client.query(f"SELECT 1 FROM `{table}`", bigquery.QueryJobConfig(dry_run=True))
        statistics = job._properties.get("statistics", {})
        if statistics.get("rowLevelSecurityStatistics", {}).get("rowLevelSecurityApplied"):
            return True
    progress.warn(
        f"Could not list the row access policies of {table_id(table)}. If it has any, the overwrite removes "
        "them. Grant bigquery.rowAccessPolicies.list to have that checked."
    )
    return False
