"""Beam's own handler, on a server that is already running."""

import json
from urllib.parse import urlsplit

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.ml.inference.vllm_inference import VLLMCompletionsModelHandler

from benchmarks.arms import shared_params


class _RunningServer:
    def __init__(self, url):
        self._port = urlsplit(url).port

    def get_server_port(self):
        return self._port

    def check_connectivity(self):
        pass


class _Handler(VLLMCompletionsModelHandler):
    """Changed only in that it uses a server which is already running on this machine."""

    def __init__(self, model_name, url):
        super().__init__(model_name)
        self._url = url

    def load_model(self):
        return _RunningServer(self._url)

    def share_model_across_processes(self):
        return False


def run_inference(input_path, output_path, model_name, urls):
    handler = _Handler(model_name, urls[0])
    params = shared_params(input_path)
    arguments = {"max_tokens": params.pop("max_tokens"), "temperature": 0, "extra_body": params}
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        prompts = pipeline | beam.io.ReadFromText(input_path) | beam.Map(lambda x: json.loads(x)["prompt"])
        _ = (
            prompts
            | RunInference(handler, inference_args=arguments)
            | beam.Map(lambda x: json.dumps({"prompt": x.example, "answer": x.inference.choices[0].text}))
            | beam.io.WriteToText(output_path, shard_name_template="")
        )
