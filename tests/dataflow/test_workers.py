import itertools
import re
import typing

import pytest

from beam_llm import ConfigurationError
from beam_llm.dataflow.options import GpuType
from beam_llm.dataflow.shapes import GPUS
from beam_llm.job.dataflow import derive_options
from beam_llm.job.spec import JobSpec
from beam_llm.models.base import ModelFile, ModelStore, ResolvedModel

JOB = {"input_source": "gs://b/in.csv", "model_name": "m", "output_table": "gs://b/out.csv"}
EIGHT = {"gpu_type": "h100", "num_gpus": 8}
STREAM = {"input_source": "projects/test-project/topics/in", "output_table": "delta:gs://b/out"}
ONE_PROCESS = "no_use_multiple_sdk_containers"
OWN = "worker_accelerator=type:nvidia-tesla-a100;count:2;install-nvidia-driver"


def derive(beam=None, gigabytes=1, config=None, **options):
    spec = JobSpec.parse(**JOB | options, runner="DataflowRunner")
    weights = ModelFile("model.safetensors", int(gigabytes * 1e9), "")
    model = ResolvedModel("m", "m", config or {}, None, ModelStore(), (weights,))
    derived, fleet = derive_options(spec, None if spec.endpoint else model, beam or {})
    return derived | fleet


def test_every_gpu_type_has_machines():
    assert set(typing.get_args(GpuType)) == set(GPUS)


def test_every_refused_shape_leads_to_a_valid_one_that_wastes_no_gpu():
    for gpu_type, tensor, total in itertools.product(GPUS, range(1, 19), range(1, 19)):
        options = {"gpu_type": gpu_type, "tensor_parallel_size": tensor, "num_gpus": total}
        for _ in range(2):
            try:
                derive(**options)
            except ConfigurationError as refusal:
                name, value = re.search(r"(num_gpus|tensor_parallel_size)\D+(\d+)", str(refusal)).groups()
                options[name] = int(value)
        got = derive(**options)
        assert got["num_gpus"] == options["num_gpus"] == got["concurrency"] * options["tensor_parallel_size"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 3}, "nearest tensor_parallel_size that does is 4"),
        ({"tensor_parallel_size": 8, "gpu_type": "t4"}, "at most 4. Use tensor_parallel_size=4"),
        ({"tensor_parallel_size": 4, "num_gpus": 9}, "Use num_gpus=8"),
        ({"gpu_type": "h100-mega", "concurrency": 3}, r"Use concurrency=8\.$"),
        ({"num_gpus": 3, "concurrency": 2}, "needs num_gpus=2, not 3"),
        ({"gigabytes": 54}, 'tensor_parallel_size=4, or gpu_type="a100-80gb", or a quantized'),
        ({"tensor_parallel_size": 4, "config": {"num_attention_heads": 14}}, "tensor_parallel_size=2"),
        ({"vllm_server_kwargs": {"pipeline-parallel-size": "two"}}, "whole number"),
        ({"beam": {"machine_type": "a2-highgpu-1g"}}, 'Use gpu_type="a100"'),
        ({"beam": {"machine_type": "e2-standard-8"}}, "one like g2-standard-4"),
        ({"beam": {"machine_type": "g2-standard-8"}, "tensor_parallel_size": 2}, "that does is 1"),
        ({"beam": {"dataflow_service_options": [OWN]}, "gpu_type": "l4"}, "gpu_type would do nothing"),
        ({"beam": {"dataflow_service_options": [OWN]}, "tensor_parallel_size": 4}, "count:4 or more"),
        ({"beam": {"experiments": ["worker_accelerator=type:other;count:1"]}}, "Name one in machine_type"),
    ],
)
def test_an_impossible_shape_names_the_nearest_valid_one(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        derive(**arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"gigabytes": 16}, {"machine_type": "g2-standard-8", "disk_size_gb": 90}),
        ({"gigabytes": 140, "gpu_type": "a100-80gb", "tensor_parallel_size": 2}, {"disk_size_gb": 230}),
        ({"gigabytes": 30, "quantization": "fp8"}, {"machine_type": "g2-standard-12"}),
        ({"gigabytes": 30, "config": {"torch_dtype": "float32"}}, {"machine_type": "g2-standard-8"}),
        ({"vllm_server_kwargs": {"pipeline_parallel_size": 2}}, {"machine_type": "g2-standard-24"}),
        ({"tensor_parallel_size": 2}, {"num_gpus": 2, "concurrency": 1}),
        (
            {"beam": {"machine_type": "g2-custom-8-40960"}},
            {"machine_type": "g2-custom-8-40960", "num_gpus": 1},
        ),
        ({"beam": {"machine_type": "n1-standard-32"}, "gpu_type": "t4"}, {"num_gpus": 1}),
        ({"beam": {"machine_type": "g2-standard-96"}, "num_gpus": 16}, {"num_workers": 2}),
        (
            {"beam": {"max_num_workers": 2}, "num_gpus": 4},
            {"num_workers": 2, "autoscaling_algorithm": "NONE"},
        ),
        (
            {"beam": {"dataflow_service_options": [OWN]}, "num_gpus": 4},
            {"machine_type": "a2-highgpu-2g", "num_workers": 2, "dataflow_service_options": [OWN]},
        ),
        (
            {"beam": {"experiments": ["use_multiple_sdk_containers"]}},
            {"experiments": ["use_multiple_sdk_containers", "use_sibling_sdk_workers"]},
        ),
        ({"limit": 10, "num_gpus": 64}, {"num_workers": 1, "max_num_workers": 1, "num_gpus": 1}),
        ({"limit": 10, "num_gpus": 64, "gpu_type": "h100"}, {"num_workers": 1, "num_gpus": 8}),
        ({"limit": 10, "num_gpus": 4, "beam": {"dataflow_service_options": [OWN]}}, {"num_workers": 1}),
        ({"limit": 25_000, "num_gpus": 64}, {"num_workers": 3}),
        ({"limit": 10**7, "num_gpus": 64}, {"num_workers": 64}),
        ({"limit": 10, "beam": {"num_workers": 4}}, {"num_workers": 4}),
    ],
)
def test_machines_follow_the_model_and_the_users_own_options(arguments, expected):
    derived = derive(**arguments)
    assert {name: derived[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "experiment", "threads"),
    [
        ({}, ONE_PROCESS, 16),
        (EIGHT, "use_sibling_sdk_workers", 1),
        (EIGHT | {"tensor_parallel_size": 8}, ONE_PROCESS, 16),
        (EIGHT | {"beam": {"experiments": [ONE_PROCESS]}}, ONE_PROCESS, 128),
        (STREAM, ONE_PROCESS, 512),
        (STREAM | {"max_in_flight": 100}, ONE_PROCESS, 100),
        (STREAM | EIGHT | {"max_in_flight": 100}, ONE_PROCESS, 800),
        (STREAM | EIGHT, ONE_PROCESS, 2048),
    ],
)
def test_processes_and_threads_are_enough_to_fill_the_engines(arguments, experiment, threads):
    derived = derive(**arguments)
    assert (derived["experiments"], derived["number_of_worker_harness_threads"]) == ([experiment], threads)


def test_flex_start_has_the_small_h100_machines():
    derived = derive(gpu_type="h100", flex_start=True)
    assert derived["machine_type"] == "a3-highgpu-1g"
    assert derived["dataflow_service_options"] == [
        "worker_accelerator=type:nvidia-h100-80gb;count:1;install-nvidia-driver:latest;provisioning_model:FLEX_START"
    ]


def test_a_higher_maximum_leaves_autoscaling_on():
    derived = derive({"max_num_workers": 9}, num_gpus=2)
    assert derived["num_workers"] == 2
    assert not {"autoscaling_algorithm", "max_num_workers"} & derived.keys()


def test_an_endpoint_gets_no_gpu():
    derived = derive(endpoint="http://server/v1")
    assert derived["dataflow_service_options"] == []
    assert not {"machine_type", "num_workers", "disk_size_gb"} & derived.keys()
