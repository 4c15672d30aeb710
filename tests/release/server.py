"""The stand-in server, with replies that are fixed here. As a program it takes `vllm serve`'s arguments."""

import argparse
import json
import os
import sys

from aiohttp import web

from tests.support.stand_in import StandIn

MODEL = "stand-in"
MARK = "Q:"
"""Every row's prompt has this, which tells its request from a probe."""


def prompt_of(body):
    """The prompt, or the last message's content."""
    return str(body["messages"][-1]["content"] if "messages" in body else body["prompt"])


class Server(StandIn):
    """Answers `LABEL PROMPT`, or `LABEL NUMBER PROMPT` when it samples, so that no two samples are equal.

    A prompt with "long" in it is cut off, and one with "refuse" is refused. One with "wait" gets no
    reply while `holds` is set.
    """

    def __init__(self, model=MODEL, label="live"):
        super().__init__(model)
        self.label = label
        self.holds = False
        self.json_answer = {"team": "billing", "minutes": 5}
        self.intercept = self._fixed_reply

    @property
    def row_requests(self):
        return [body for body in self.requests if MARK in json.dumps(body)]

    @property
    def row_prompts(self):
        return sorted(map(prompt_of, self.row_requests))

    def _fixed_reply(self, body, request):
        prompt = prompt_of(body)
        if "refuse" in prompt:
            error = {"message": f"{self.label} refusal", "type": "BadRequestError", "code": 400}
            return web.json_response({"error": error}, status=400)
        if self.holds and "wait" in prompt:
            self.quota = 0
            return None
        if body.get("stream"):
            return None
        is_cut_off = "long" in prompt
        generated = body.get("max_tokens", 16) if is_cut_off else 2
        choices = [
            {"index": index, "finish_reason": "length" if is_cut_off else "stop", **self._answer(body)}
            for index in range(body.get("n", 1))
        ]
        usage = {
            "prompt_tokens": 10,
            "completion_tokens": generated,
            "total_tokens": 10 + generated,
            "prompt_tokens_details": {"cached_tokens": 4},
        }
        kind = "chat.completion" if "messages" in body else "text_completion"
        header = {"id": "cmpl-1", "object": kind, "created": 0, "model": self.model}
        return web.json_response({**header, "choices": choices, "usage": usage})

    def _answer(self, body):
        number = f" {len(self.requests)}" if body.get("temperature") else ""
        text = f"{self.label}{number} {prompt_of(body)}"
        if labels := body.get("structured_outputs", {}).get("choice"):
            text = labels[0]
        elif "response_format" in body:
            text = json.dumps(self.json_answer)
        if "messages" not in body:
            return {"text": text, "logprobs": None}
        message = {"role": "assistant", "content": text}
        if "think" in prompt_of(body):
            message["reasoning"] = "some thinking"
        if body.get("tools"):
            function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
            message["tool_calls"] = [{"id": "call-1", "type": "function", "function": function}]
        token = {"token": "a", "logprob": -0.5}
        logprobs = {"content": [{**token, "top_logprobs": [token]}]} if body.get("logprobs") else None
        return {"message": message, "logprobs": logprobs}


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name")
    known, _ = parser.parse_known_args()
    with open(os.environ["RELEASE_ENGINE_STARTS"], "a") as starts:
        starts.write(json.dumps(sys.argv[1:]) + "\n")
    server = Server(known.served_model_name, os.environ["RELEASE_ENGINE_LABEL"])
    web.run_app(server.app(), host="127.0.0.1", port=known.port, access_log=None, shutdown_timeout=0.01)


if __name__ == "__main__":
    main()
