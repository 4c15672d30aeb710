"""A loopback server that answers as Dataflow's REST API does. Google's own types parse every body."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from google.cloud import dataflow_v1beta3 as api

from tests.support.google import PROJECT

REGION = "us-central1"
JOB_ID = "2026-01-31_12_00_00-123456789"
_IMPORTANCE = ("DEBUG", "DETAILED", "BASIC", "WARNING", "ERROR")
_CALLS = {
    ("POST", "jobs"): "create",
    ("GET", "jobs"): "list",
    ("GET", f"jobs/{JOB_ID}"): "get",
    ("PUT", f"jobs/{JOB_ID}"): "update",
    ("GET", f"jobs/{JOB_ID}/messages"): "messages",
    ("GET", f"jobs/{JOB_ID}/metrics"): "metrics",
    ("POST", "flexTemplates:launch"): "launch",
}


class Dataflow:
    """It holds one job.

    Attributes:
        states: What the next looks at the job will see. The last one stays.
        faults: For a call, what happens to its next requests: a status, "drop", or "lose the reply".
        messages: Pairs of importance and text.
    """

    def __init__(self):
        self.job = self.launch = None
        self.states = ["RUNNING"]
        self.faults, self.messages, self.metrics, self.calls = {}, [], [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.dataflow = self
        # Beam speaks REST only to an address with this name in it.
        self.url = f"http://localhost:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def count(self, name, value, step="Answer", namespace="beam_llm", origin="user", **context):
        context = {"step": step, "namespace": namespace, **context}
        self.metrics.append({"name": {"origin": origin, "name": name, "context": context}, "scalar": value})

    def answer(self, call, query, body):
        if call in ("create", "launch"):
            return self._start(call, body)
        if call == "list":
            own = (
                {"id": JOB_ID, "name": self.job.name, "currentState": f"JOB_STATE_{self.states[0]}"}
                if self.job
                else None
            )
            return 200, {"jobs": [{"id": "another", "name": "another"}, *([own] if own else [])]}
        if self.job is None:
            return 404, "no such job"
        if call == "get":
            state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
            whole = query.get("view") == [str(api.JobView.JOB_VIEW_ALL.value)]
            job = json.loads(api.Job.to_json(self.job)) if whole else {"id": JOB_ID}
            return 200, {**job, "currentState": state if isinstance(state, int) else f"JOB_STATE_{state}"}
        if call == "update":
            if api.Job.from_json(body).requested_state != api.JobState.JOB_STATE_CANCELLED:
                return 400, "not a cancellation"
            self.states = ["CANCELLING", "CANCELLING", "CANCELLED"]
            return 200, {"id": JOB_ID}
        return 200, {"metrics": self.metrics} if call == "metrics" else self._page_of_messages(query)

    def _start(self, call, body):
        if json.loads(body).get("replaceJobId") or json.loads(body).get("launchParameter", {}).get("update"):
            self.job = None
        if self.job and call == "create":  # Beam tells by the request's id that it is not its own job.
            return 200, {"id": JOB_ID, "name": self.job.name, "clientRequestId": self.job.client_request_id}
        if self.job:
            return 409, "There is already an active job of that name."
        if call == "create":
            self.job = api.Job.from_json(body)
            self.job.id = JOB_ID
            return 200, json.loads(api.Job.to_json(self.job))
        self.launch = api.LaunchFlexTemplateRequest.from_json(body).launch_parameter
        self.job = api.Job(id=JOB_ID, name=self.launch.job_name)
        return 200, {"job": {"id": JOB_ID}}

    def _page_of_messages(self, query):
        least = api.JobMessageImportance(int(query["minimumImportance"][0])).name.removeprefix("JOB_MESSAGE_")
        texts = [text for kind, text in self.messages if _IMPORTANCE.index(kind) >= _IMPORTANCE.index(least)]
        start = int(query.get("pageToken", [0])[0])
        more = {"nextPageToken": str(start + 2)} if texts[start + 2 :] else {}
        return {"jobMessages": [{"messageText": text} for text in texts[start : start + 2]], **more}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        dataflow, url = self.server.dataflow, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = _CALLS.get(
            (self.command, re.sub(f"^/v1b3/projects/{PROJECT}/locations/{REGION}/", "", url.path))
        )
        dataflow.calls.append(call)
        fault = dataflow.faults[call].pop(0) if dataflow.faults.get(call) else None
        if fault == "drop":
            return
        status, reply = (fault, "a fault") if isinstance(fault, int) else (404, "no such job")
        if call and not isinstance(fault, int):
            status, reply = dataflow.answer(call, parse_qs(url.query), body)
        if fault == "lose the reply":
            status, reply = 502, "Bad Gateway"
        data = json.dumps(reply if status == 200 else {"error": {"code": status, "message": reply}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass
