"""Pub/Sub as a streaming job's input and output."""

import contextlib
import logging
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.io.gcp.pubsub import PubsubMessage, ReadFromPubSub, WriteToPubSub
from google.api_core.exceptions import GoogleAPICallError, InvalidArgument, NotFound
from google.auth.exceptions import GoogleAuthError
from google.cloud.pubsub_v1 import PublisherClient, SubscriberClient

from beam_llm.connectors.base import Write
from beam_llm.connectors.pubsub_names import is_topic
from beam_llm.connectors.streams import StreamSink, too_large
from beam_llm.core.arrow import dump_json, maps_as_objects
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.row import Row

# Pub/Sub takes 10 MB, but Dataflow only 7. The rest is for an error that is added after the fit.
MAX_ROW_BYTES = 6_900_000
_LOOK_UP_SECS = 10
_LOG = logging.getLogger(__name__)


class PubSubSource:
    """A subscription, or a topic to which the runner subscribes for as long as the job runs."""

    def __init__(self, location: str) -> None:
        self.name = location
        self._is_topic = is_topic(location)

    def check(self, output: str) -> None:
        """Raises `ConfigurationError` unless it can be pulled from, and is not fed by `output`."""
        found, topic = _look_up(self.name), self.name
        if found is not None and not self._is_topic:
            topic = found.topic
            exports = found.bigquery_config.table or found.cloud_storage_config.bucket
            if found.push_config.push_endpoint or exports:
                raise ConfigurationError(f"{self.name} delivers by itself. Give a pull subscription.")
            if found.detached or topic == "_deleted-topic_":
                raise ConfigurationError(f"{self.name} has lost its topic. Give another subscription.")
        if topic == output:
            raise ConfigurationError(
                f"the output {output} feeds the input, so the job would answer itself forever. "
                "Write to another topic."
            )

    def read(self) -> beam.PTransform:
        """A root transform that gives `PubsubMessage`s."""
        where = {"topic" if self._is_topic else "subscription": self.name}
        return ReadFromPubSub(**where, with_attributes=True)


class PubSubSink(StreamSink):
    """A topic that gets each row as one JSON object. An error row has the attribute `error_code`."""

    def __init__(self, location: str) -> None:
        if not is_topic(location):
            raise ConfigurationError(
                f"{location} is a subscription, which cannot be written. Give its topic."
            )
        self.name = location

    def prepare(self, write: Write) -> None:
        if write.partition_by:
            raise ConfigurationError("partition_by would do nothing with a Pub/Sub output. Leave it out.")
        found = _look_up(self.name)
        if found is not None and found.schema_settings.schema:
            raise ConfigurationError(
                f"{self.name} has a schema, and one row that broke it would stall the job. "
                "Write to a topic without one."
            )

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        sizes = {name: len(dump_json({name: value})) for name, value in _as_json(values, write).items()}
        reasons = too_large(sizes, MAX_ROW_BYTES, "Pub/Sub")
        values.update(dict.fromkeys(reasons))
        return reasons

    def append(self, write: Write) -> beam.PTransform:
        return _Publish(self.name, write)


class _Publish(beam.PTransform):
    def __init__(self, topic: str, write: Write) -> None:
        super().__init__()
        self._topic, self._write = topic, write

    def expand(self, rows: beam.PCollection) -> None:
        _ = (
            rows
            | "Encode" >> beam.Map(_to_message, self._write)
            | WriteToPubSub(self._topic, with_attributes=True)
        )


def _to_message(row: Row, write: Write) -> PubsubMessage:
    attributes = {"error_code": row.error.code} if row.error else {}
    return PubsubMessage(dump_json(_as_json(row.values, write)), attributes)


def _as_json(values: dict[str, Any], write: Write) -> dict[str, Any]:
    return maps_as_objects(values, pa.struct(write.schema))


def _look_up(location: str) -> Any:
    """The topic or subscription, or None if we may not ask: the workers can have rights that we lack."""
    call: dict[str, Any] = {"retry": None, "timeout": _LOOK_UP_SECS}
    try:
        if is_topic(location):
            publisher = PublisherClient()
            with contextlib.closing(publisher.transport):
                return publisher.get_topic(topic=location, **call)
        with SubscriberClient() as subscriber:
            return subscriber.get_subscription(subscription=location, **call)
    except (NotFound, InvalidArgument):
        raise ConfigurationError(f"{location} does not exist. Check the name, or create it.") from None
    except GoogleAuthError as error:
        raise ConfigurationError(
            f"cannot reach {location}: {error} Sign in with `gcloud auth application-default login`."
        ) from error
    except GoogleAPICallError as error:
        _LOG.warning("Could not check %s, so the job starts without that check (%s)", location, error.message)
        return None
