"""Measures cells on real vLLM, one engine at a time. A cell is a pair of a workload and an arm."""

import functools
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import peers, small_model, workloads
from benchmarks.arms import read_rows, run_arm, write_rows
from benchmarks.cells import WORKLOADS, make_rows
from benchmarks.servers import Server, engine_settings, serve, tokenizer

TWO_SERVERS = "two-servers"
# These run last, so that the comparison with the embedded peers is complete first.
_LATE_ARMS = ("keyed", "stock", TWO_SERVERS)
_SMOL_OPTIONS = {"max_model_len": 2048, "dtype": "float32", "env_vars": {"VLLM_CPU_KVCACHE_SPACE": "1"}}


class Bench:
    """Its methods yield a dict for each run: the figures, or the `error` of a run that failed."""

    def __init__(self, arguments, folder):
        self._arguments, self._folder = arguments, folder
        self._floors, self._block_size = {}, None  # The engine says what size its blocks are.
        self._model = arguments.model or small_model.write_small_model(folder / "small-llama")
        self._options = ({} if arguments.model else small_model.ENGINE_OPTIONS) | arguments.engine_options
        self._warm_up_path = folder / "warm-up.jsonl"
        write_rows(self._warm_up_path, workloads.tenants(64))

    def run(self, cells):
        for module in dict.fromkeys(peers.MODULES.values()):
            if own := [cell for cell in cells if peers.MODULES.get(cell[1]) == module]:
                yield from self._embedded(module, own)
        if own := [cell for cell in cells if cell[0] == "labels"]:
            yield from self._labels(own)
        if own := [cell for cell in cells if cell[0] != "labels" and cell[1] not in peers.MODULES]:
            yield from self._served(own)

    def _embedded(self, module, cells):
        left = self._repeated(cells)
        jobs = [(arm, self._input(name)) for name, arm in left]
        settings = engine_settings(self._model, **self._options)
        try:
            for seconds, computed, block_size in peers.run_peer(module, jobs, self._warm_up_path, *settings):
                self._block_size = block_size
                yield self._result(*left.pop(0), seconds=seconds, computed=computed)
        except RuntimeError as error:
            name, arm = (left or cells)[0]
            yield {"workload": name, "arm": arm, "error": str(error)}

    def _served(self, cells):
        with ExitStack() as stack:
            servers = []

            def add_server(url=None):
                env_vars = {**self._options.get("env_vars", {}), "REPLICA": str(len(servers))}
                started = serve(self._model, **self._options | {"env_vars": env_vars})
                servers.append(server := Server(url, self._model) if url else stack.enter_context(started))
                run_arm("limit", self._warm_up_path, server.model_name, [server.url])
                self._block_size = server.block_size()

            for url in self._arguments.endpoint or [None]:
                add_server(url)
            early = [cell for cell in cells if cell[1] not in _LATE_ARMS]
            late = [self._repeated([cell for cell in cells if cell[1] == arm]) for arm in _LATE_ARMS]
            for name, arm in sum(late, self._repeated(early)):
                if arm == TWO_SERVERS and len(servers) < 2:
                    add_server()
                yield self._measure(name, arm, servers if arm == TWO_SERVERS else servers[:1])

    def _labels(self, cells):
        model = Path(hf_hub_download(small_model.TOKENIZER, "model.safetensors")).parent
        write_rows(few := self._folder / "few.jsonl", list(read_rows(self._input("labels")))[:8])
        with serve(model, **_SMOL_OPTIONS) as server:
            # The first request for a grammar, or for logprobs, compiles code.
            for name, arm in cells:
                self._measure(name, arm, [server], few)
            labels = {}
            for name, arm in self._repeated(cells):
                result = self._measure(name, arm, [server])
                if "error" not in result:
                    labels[arm] = {row["review"]: row["label"] for row in read_rows(self._output(arm))}
                    result["labels"] = dict(Counter(labels[arm].values()))
                    if len(labels) == 2:
                        one, other = (set(each.items()) for each in labels.values())
                        result["same_label"] = len(one & other) / len(one)
                        labels.clear()
                yield result

    def _measure(self, name, arm, servers, path=None):
        path, urls = path or self._input(name), [server.url for server in servers]
        for server in servers:
            server.reset_cache()
        before = [server.computed_tokens() for server in servers]
        try:
            job = "ours" if arm == TWO_SERVERS else arm
            seconds, _ = run_arm(job, path, servers[0].model_name, urls, keep=self._output(arm))
        except RuntimeError as error:
            return {"workload": name, "arm": arm, "error": str(error)}
        counts = [server.computed_tokens() - start for server, start in zip(servers, before, strict=True)]
        shares = {"largest_share": max(counts) / sum(counts)} if len(servers) > 1 else {}
        return self._result(name, arm, seconds=seconds, computed=sum(counts), **shares)

    def _result(self, name, arm, **figures):
        rows = list(read_rows(self._input(name)))
        if floor := WORKLOADS[name].floor:
            if name not in self._floors:
                self._floors[name] = floor(rows, self._encode, self._block_size)
            figures["floor"] = self._floors[name]
        return {"workload": name, "arm": arm, "rows": len(rows), **figures}

    def _repeated(self, cells):
        """Every other repeat runs backwards, so that a drift in the machine's speed favours no arm."""
        return [cell for n in range(self._arguments.repeats) for cell in cells[:: -1 if n % 2 else 1]]

    def _input(self, name):
        if not (path := self._folder / f"{name}.jsonl").exists():
            write_rows(path, make_rows(name, self._arguments))
        return path

    def _output(self, arm):
        return self._folder / f"{arm}.out"

    @functools.cached_property
    def _encode(self):
        if self._arguments.endpoint:
            return Server(self._arguments.endpoint[0], self._model).tokenize
        return tokenizer(self._model, **self._options)
