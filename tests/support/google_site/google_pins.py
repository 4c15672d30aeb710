"""Patches the defaults of Google's libraries that no environment variable reaches.

Each patch waits for its module to be imported, so a process that never uses Google pays nothing.
"""

import os
import sys
from importlib.machinery import PathFinder

NOWHERE = "127.0.0.1:9"


def _anonymous_credentials(module):
    def default(*args, **kwargs):
        from google.auth.credentials import AnonymousCredentials

        return AnonymousCredentials(), os.environ.get("GOOGLE_CLOUD_PROJECT")

    module.default = default


def _loopback_channels(module):
    """gRPC opens its sockets in C, so its hosts are replaced before it sees them."""

    def create_channel(target, *args, options=None, **kwargs):
        import grpc

        if target.startswith("bigquerystorage."):
            target = os.environ["BEAM_LLM_TEST_BIGQUERY_GRPC"]
        elif not target.startswith(("127.0.0.1:", "localhost:")):
            target = NOWHERE
        return grpc.insecure_channel(target, options=options)

    module.create_channel = create_channel


def _loopback_sessions(module):
    """A request for any other host goes to the stand-in that a test names, or nowhere."""
    get_adapter = module.AuthorizedSession.get_adapter

    class ToLoopback(module.requests.adapters.HTTPAdapter):
        def send(self, request, **more):
            _, _, host, path = request.url.split("/", 3)
            request = request.copy()
            request.url = f"http://{os.environ.get('BEAM_LLM_TEST_GOOGLE_APIS', NOWHERE)}/{path}"
            request.headers["Host"] = host
            return super().send(request, **more)

    def pinned_adapter(self, url):
        is_loopback = url.split("/")[2].partition(":")[0] in ("127.0.0.1", "localhost")
        return get_adapter(self, url) if is_loopback else ToLoopback()

    module.AuthorizedSession.get_adapter = pinned_adapter


def _emulated_bigquery(module):
    url = os.environ["BIGQUERY_EMULATOR_HOST"] + "/bigquery/v2/"
    module.BigqueryV2.BASE_URL = module.BigqueryV2.MTLS_BASE_URL = url


def _no_metadata(module):
    module.BASE_METADATA_URL = f"http://{NOWHERE}/"
    module.fetch_dataflow_job_id = lambda: ""


def _no_project_lookup(module):
    module._get_project_number = lambda *args, **kwargs: int(os.environ["BEAM_LLM_TEST_PROJECT_NUMBER"])


def _quick_polling(module):
    """Beam sleeps five seconds between looks at a job that the emulator ends at once."""
    wait = module.BigQueryWrapper.wait_for_bq_job

    def wait_for_bq_job(self, job_reference, sleep_duration_sec=5, max_retries=0):
        return wait(self, job_reference, 0.05, max_retries)

    module.BigQueryWrapper.wait_for_bq_job = wait_for_bq_job


PATCHES = {
    "google.auth": _anonymous_credentials,
    "google.auth._default": _anonymous_credentials,
    "google.auth.transport.requests": _loopback_sessions,
    "google.api_core.grpc_helpers": _loopback_channels,
    "apache_beam.io.gcp.internal.clients.bigquery.bigquery_v2_client": _emulated_bigquery,
    "apache_beam.io.gcp.gce_metadata_util": _no_metadata,
    "apache_beam.io.gcp.gcsio": _no_project_lookup,
    "apache_beam.io.gcp.bigquery_tools": _quick_polling,
}


class _PatchOnImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                PATCHES[name](module)

            spec.loader.exec_module = exec_module
        return spec


def install():
    for name, patch in PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])
    sys.meta_path.insert(0, _PatchOnImport)
