"""A runner whose workers are processes that the script in FLEET_WORKER starts."""

import os

from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment


class FleetRunner(PipelineRunner):
    """Not a subclass of Beam's local runner, so that a job treats it as a remote one."""

    def run_pipeline(self, pipeline, options):
        workers = SubprocessSDKEnvironment.from_command_string(os.environ["FLEET_WORKER"])
        return FnApiRunner(default_environment=workers).run_pipeline(pipeline, options)
