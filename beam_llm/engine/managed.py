"""A process's side of the servers that a supervisor runs. `supervisor` describes their shared folder."""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from beam_llm.core import progress, storage
from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.hashing import digest
from beam_llm.core.locks import try_lock
from beam_llm.core.options import ModelOptions
from beam_llm.engine import hardware
from beam_llm.engine.adapters import adapter_flags
from beam_llm.engine.command import Command, check_machine, serve_command, template_flag, user_flags
from beam_llm.engine.diagnose import CURES, explain_failure
from beam_llm.engine.locate import find_vllm, is_cpu_build
from beam_llm.engine.servers import Address, Requeue, Servers
from beam_llm.engine.sharing import Seat
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.warm import EngineFolder, running_engines
from beam_llm.models import ResolvedModel, fetch_model

_DEVICES = "CUDA_VISIBLE_DEVICES"
_POLL_SECS = 0.1
_HEALTHY_SECS = 3600
# How long a replica that has given up waits before it starts again, the first time.
_PAUSE_SECS = 60
# For this long, all of a process's threads hear of a failure.
_REPORT_SECS = 2


class ManagedServers(Servers):
    """Making one downloads the model and takes a lease. `start` or `address` starts the servers.

    It also stops idle engines of other settings, whose memory this one needs. Setting `abandoned`
    ends the download.
    """

    managed = True

    def __init__(
        self, spec: EngineSpec, model: ResolvedModel, abandoned: threading.Event | None = None
    ) -> None:
        super().__init__()
        self._spec = spec
        self._model = model
        self._abandoned = abandoned or threading.Event()
        self._engine = EngineFolder.of(spec.server_key)
        self._folder = self._engine.path
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._ended: set[str] = set()
        self._reported: dict[str, float] = {}
        """When this process first raised each failure, by its server's token."""
        self._waiting = asyncio.Lock()
        self._folder.mkdir(exist_ok=True)
        for other in running_engines():
            if other != self._engine:
                _replace_if_idle(other)
        self._command = self._build_command()
        self._about = {"model": spec.options.model_name, "command": self._command_digest()}
        if self._engine.is_running and self._engine.read("about.json") != self._about:
            _replace_if_idle(self._engine)
        self.count = len(self._command.environments)
        self.max_in_flight = self._command.max_in_flight
        self._lease = (self._folder / "lease").open("a")
        fcntl.flock(self._lease, fcntl.LOCK_SH)
        is_kept = spec.options.given("keep_engine_secs")
        self._keep = self._engine.keep(spec.options.keep_engine_secs or 0) if is_kept else None
        self.seat: Seat = Seat(self._folder, self.count)

    @property
    def notes(self) -> tuple[str, ...]:
        return self._command.notes

    @property
    def description(self) -> str:
        if not self._gpus:
            return f"this machine's CPU ({os.cpu_count()} cores)"
        used = {device for each in self._command.environments for device in each[_DEVICES].split(",")}
        names = Counter(gpu.name for gpu in self._gpus if gpu.device in used)
        return "this machine's " + " and ".join(f"{count} x {name}" for name, count in names.items())

    def start(self) -> None:
        self._ensure_supervisor()
        progress.set_status("")

    async def address(self, replica: int) -> Address:
        while replica not in self.ready:
            async with self._waiting:
                if address := self.ready.get(replica) or self._look_for(replica):
                    self.ready[replica] = address
                else:
                    await asyncio.sleep(_POLL_SECS)
        return self.ready[replica]

    def current_url(self, replica: int) -> str:
        """Waits for the replica. Asks the supervisor each time, for a client that reports no crash to us."""
        while True:
            try:
                if address := self._look_for(replica):
                    return address.base_url
            except Requeue:
                replica = (replica + 1) % self.count
            time.sleep(_POLL_SECS)

    def is_replaced(self, replica: int, address: Address) -> bool:
        return address.token in self._ended

    def restart(self, replica: int, address: Address) -> None:
        if address.token not in self._ended:
            self._ended.add(address.token)
            self.ready.pop(replica, None)
            (self._folder / f"restart-{address.token}").touch()

    @asynccontextmanager
    async def isolation(self, replica: int) -> AsyncIterator[None]:
        with (self._folder / f"suspect-{replica}").open("a") as file:
            while not try_lock(file, fcntl.LOCK_EX):
                await asyncio.sleep(_POLL_SECS)
            yield

    def close(self) -> None:
        self.seat.close()
        if self._keep:
            self._keep.close()
        self._lease.close()
        self._engine.wait_for_stop()
        if self._supervisor:
            self._supervisor.poll()

    def _build_command(self) -> Command:
        spec, options = self._spec, self._spec.options
        program = find_vllm(options.vllm_executable)
        visible, is_cpu = (options.env_vars or {}).get(_DEVICES), is_cpu_build(program)
        self._gpus = gpus = [] if is_cpu else hardware.gpus(visible)
        if not self._engine.is_running:  # If it is, it holds what the check would find missing.
            check_machine(options, gpus, is_cpu)
        folder = fetch_model(self._model, options.group(ModelOptions), on_progress=self._show_download)
        chosen = {"reasoning-parser": spec.reasoning_parser} if spec.reasoning_parser else {}
        if spec.is_pooling:
            chosen["runner"] = "pooling"
        chosen |= adapter_flags(spec, self._show_download)
        if spec.chat_template:
            template = self._folder / "chat_template.jinja"
            draft = template.with_suffix(f".{os.getpid()}")
            draft.write_text(spec.chat_template, encoding="utf-8")
            chosen["chat-template"] = str(draft.replace(template))
        return serve_command(options, program, folder, self._model.config, gpus, chosen)

    def _command_digest(self) -> str:
        """What can change under a warm engine while the options stay the same."""
        inherited = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        devices = [each.get(_DEVICES) for each in self._command.environments]
        template = template_flag(user_flags(self._spec.options))
        facts = [self._command.arguments, inherited, devices, template]
        return digest(json.dumps(facts, sort_keys=True).encode()).hex()

    def _show_download(self, done: int, total: int) -> None:
        if self._abandoned.is_set():
            raise EngineError("The engine was stopped.")
        percent = 10 * (10 * done // max(total, 1))
        progress.set_status(f"Downloading {self._model.name}: {percent}% of {total / 1e9:.2f} GB")

    def _look_for(self, replica: int) -> Address | None:
        self._ensure_supervisor()
        if not (state := self._engine.read("state.json")):
            return None
        if failure := state["failures"][replica]:
            if not all(state["failures"]):
                raise Requeue(f"has failed ({failure['what']} See {failure['log_file']})")
            self._report(failure)
        server = state["replicas"][replica]
        if server is None or server["token"] in self._ended:
            verb = "Restarting" if self._ended else "Starting"
            progress.set_status(f"{verb} vLLM (log: {self._folder / f'vllm-{replica}.log'})")
            return None
        progress.set_status("")
        return Address(f"{server['url']}/v1", server["token"])

    def _report(self, failure: dict[str, str]) -> None:
        """Raises, unless this process has done so already and another start may go better.

        A runner retries a failed bundle only a few times. So the retries wait for the next start.
        """
        error = explain_failure(failure["what"], failure["log"], failure["log_file"])
        # Once rows have been answered, it is the job that fails, and not its configuration.
        error = error if failure["stage"] == "starting" else EngineError(str(error))
        first = self._reported.setdefault(failure["token"], now := time.monotonic())
        if isinstance(error, ConfigurationError) or now - first <= _REPORT_SECS:
            raise error

    def _ensure_supervisor(self) -> None:
        """Whoever gets the `alive` lock starts the supervisor, and hands the lock on to it."""
        log = self._folder / "supervisor.log"
        if self._supervisor and (self._supervisor.poll() or 0) > 0:
            self._supervisor = None
            raise EngineError(f"The engine's supervisor failed:\n{log.read_text(errors='replace')[-2000:]}")
        with (self._folder / "alive").open("a") as alive:
            if not try_lock(alive, fcntl.LOCK_EX):
                return
            for stale in [self._folder / "state.json", *self._folder.glob("restart-*")]:
                stale.unlink(missing_ok=True)
            storage.write(str(self._folder / "about.json"), json.dumps(self._about).encode())
            settings = {
                "arguments": self._command.arguments,
                "environments": self._command.environments,
                "startup_timeout_secs": self._spec.options.startup_timeout_secs,
                "max_restarts": self._spec.options.max_engine_restarts,
                "healthy_secs": _HEALTHY_SECS,
                "pause_secs": _PAUSE_SECS,
                "hopeless": "|".join(CURES),
            }
            with log.open("wb") as output:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-I", Path(__file__).with_name("supervisor.py"), self._folder],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[alive.fileno()],
                    start_new_session=True,
                )
            assert self._supervisor.stdin
            with self._supervisor.stdin as pipe:
                pipe.write(json.dumps(settings).encode())


def _replace_if_idle(engine: EngineFolder) -> None:
    if not engine.is_in_use:
        progress.set_status("Stopping an idle engine that has other settings")
        engine.stop()


def wait_for_stop(server_key: str) -> None:
    """Waits until the servers are gone, unless they are kept or some process still uses them."""
    EngineFolder.of(server_key).wait_for_stop()
