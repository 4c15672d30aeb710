"""Runs streaming jobs from `TestStream`, and stands in for Pub/Sub on loopback."""

import json
import queue
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from apache_beam.io.gcp.pubsub import PubsubMessage
from apache_beam.metrics import Metrics
from apache_beam.testing import test_stream
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types

from beam_llm.connectors.pubsub import PubSubSource
from beam_llm.core.progress import METRICS_NAMESPACE
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from tests.support.pipelines import streams_clock

TOPIC = "projects/test-project/topics/tickets"
SUBSCRIPTION = "projects/test-project/subscriptions/tickets"
ANSWERS = "projects/test-project/topics/answers"
PAUSE = object()
"""Among messages, a silence that is long enough for every timer to fire."""
_TIMERS_IN_A_ROW = 4
_counts = Counter()


class FakePubSub:
    """The calls of Pub/Sub's gRPC API that we and Beam make. Google's client finds it by the environment."""

    def __init__(self):
        self.topics = {name: types.Topic(name=name) for name in (TOPIC, ANSWERS)}
        self.subscriptions = {SUBSCRIPTION: types.Subscription(name=SUBSCRIPTION, topic=TOPIC)}
        self.forbidden = set()
        self.published = queue.Queue()
        self._backlog = queue.Queue()
        self._sent = 0

    def send(self, message):
        """Puts a message in the subscription, and gives its id."""
        self._sent += 1
        now = {"seconds": int(time.time())}
        self._backlog.put(
            types.PubsubMessage(data=_data(message), message_id=str(self._sent), publish_time=now)
        )
        return str(self._sent)

    def __enter__(self):
        services = {
            "Publisher": {
                "GetTopic": _rpc(types.GetTopicRequest, lambda r, c: self._get(self.topics, r.topic, c)),
                "Publish": _rpc(types.PublishRequest, self._publish),
            },
            "Subscriber": {
                "GetSubscription": _rpc(
                    types.GetSubscriptionRequest,
                    lambda r, c: self._get(self.subscriptions, r.subscription, c),
                ),
                "Pull": _rpc(types.PullRequest, self._pull),
                "Acknowledge": _rpc(types.AcknowledgeRequest, lambda *_: Empty()),
            },
        }
        self._server = grpc.server(
            ThreadPoolExecutor(4),
            [grpc.method_handlers_generic_handler(f"google.pubsub.v1.{n}", m) for n, m in services.items()],
            options=[("grpc.max_receive_message_length", 10_000_000)],
        )
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self._patch = pytest.MonkeyPatch()
        self._patch.setenv("PUBSUB_EMULATOR_HOST", f"127.0.0.1:{port}")
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._patch.undo()

    def _get(self, known, name, context):
        if name in self.forbidden:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "User not authorized to perform this action.")
        if name not in known:
            context.abort(grpc.StatusCode.NOT_FOUND, "Resource not found")
        return known[name]

    def _publish(self, request, context):
        self._get(self.topics, request.topic, context)
        for message in request.messages:
            self.published.put(message)
        return types.PublishResponse(message_ids=[str(number) for number in range(len(request.messages))])

    def _pull(self, request, context):
        received = []
        with suppress(queue.Empty):
            received.append(types.ReceivedMessage(ack_id="ack", message=self._backlog.get(timeout=0.05)))
        return types.PullResponse(received_messages=received)


def _rpc(request_type, method):
    def serialize(reply):
        return reply.SerializeToString() if isinstance(reply, Empty) else type(reply).serialize(reply)

    return grpc.unary_unary_rpc_method_handler(method, request_type.deserialize, serialize)


def _data(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def as_test_stream(elements):
    """The elements in turn, with the clock moved on at each `PAUSE`, and then the stream's end.

    A last pause lets timers fire first: this runner drops what they give once the stream has ended.
    """
    stream = test_stream.TestStream().advance_watermark_to(0)
    for element in (*elements, PAUSE):
        if element is not PAUSE:
            stream.add_elements([element])
        for _ in range(_TIMERS_IN_A_ROW if element is PAUSE else 0):
            stream.advance_processing_time(24 * 3600)
    return stream.advance_watermark_to_infinity()


def run_stream(messages, pipeline_options=None, **options):
    """Runs `messages` through the job that `options` describe, to their end. Gives its counters.

    A message is bytes, or a value to send as JSON. Their ids are "0", "1" and so on.
    """
    numbers = iter(range(len(messages)))
    elements = [m if m is PAUSE else PubsubMessage(_data(m), {}, str(next(numbers))) for m in messages]
    spec = JobSpec.parse(**{"input_source": SUBSCRIPTION, **options})
    with FakePubSub():
        submission = Submission.prepare(spec, pipeline_options or {}, "")
    _counts.clear()
    with streams_clock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Metrics, "counter", _Counter)
        patch.setattr(PubSubSource, "read", lambda _: as_test_stream(elements))
        submission.submit().wait_until_finish()
    return _counts.copy()


class _Counter:
    """Stands in for Beam's, of which this runner reports only each step's first bundle."""

    def __init__(self, namespace, name):
        self._name = name if namespace == METRICS_NAMESPACE else None

    def inc(self, n=1):
        if self._name:
            _counts[self._name] += n
