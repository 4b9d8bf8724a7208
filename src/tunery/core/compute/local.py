"""Runs workloads as child processes of the server.

Each workload leads its own process group, and has a folder with its pid, its log and its GPUs. A restarted server
uses those folders to take over the workloads that are still running.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import psutil

from tunery.core.compute.fork_client import ForkServer, ForkServerError
from tunery.core.compute.local_gpus import WAITING_FOR_GPU, LocalGpus
from tunery.core.compute.local_tools import NVIDIA_DEVICE
from tunery.core.compute.types import Observation, Workload
from tunery.graders.sandbox.scratch import remove_tree
from tunery.schemas.models import HardwareProfile

log = logging.getLogger(__name__)

# The environment variables that a workload needs to find its libraries, the model cache and the Hugging Face Hub.
# None of Tunery's own credentials is among them.
INHERITED = """
    PATH HOME LANG LC_* TMPDIR XDG_CACHE_HOME LD_LIBRARY_PATH HF_* SSL_CERT_* REQUESTS_CA_BUNDLE
    HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy OMP_* MKL_* OPENBLAS_* PYTORCH_* VLLM_*
    TRITON_* GOMP_* GLOO_* NCCL_* TORCH_NCCL_* CUDA_DEVICE_ORDER
"""
DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Workloads share the cores. With OpenMP's default busy-wait, two at once slow each other down many times over.
    "GOMP_SPINCOUNT": "1000",
}
STOP_SECONDS = 5.0
HOST = "127.0.0.1"


class LocalCompute:
    """`Compute` on this machine.

    With `forks`, a CPU workload is forked from a process that has imported torch, and starts within a second.
    A GPU workload always starts as a new process, because CUDA does not survive a fork. It waits until it
    can have GPUs of its own, which it keeps until it is stopped.
    """

    workloads_download = True

    def __init__(self, root: Path, forks: bool = False, gpus: LocalGpus | None = None) -> None:
        self._root = root
        self._forks = forks
        self._children: dict[str, subprocess.Popen[bytes] | _Forked] = {}
        self._fork_server: ForkServer | None = None
        self._queued: dict[str, Workload] = {}  # workloads that wait for the fork server to be ready
        self._gpus = gpus
        self._waiting_for_gpus: dict[str, Workload] = {}
        self._loading = False
        self._lock = threading.Lock()
        root.mkdir(parents=True, exist_ok=True)

    def refusal(self, hardware: HardwareProfile) -> str | None:
        if hardware.device == "cuda" and not NVIDIA_DEVICE.exists():
            return "it needs a GPU, and this installation has none"
        return None

    def start(self, workload: Workload) -> str:
        folder = self._root / workload.name
        with self._lock:
            if (folder / "pid").exists() or workload.name in self._queued | self._waiting_for_gpus:
                return HOST
            (folder / "work").mkdir(parents=True, exist_ok=True)
            if self._can_fork(workload) and not (self._loading or (self._fork_server and self._fork_server.alive)):
                # The fork server outlives this workload, so it must not get the workload's token.
                self._fork_server = ForkServer(_environment(replace(workload, environment={})))
                self._loading = True
                threading.Thread(target=self._launch_when_ready, args=[self._fork_server], daemon=True).start()
            if self._can_fork(workload) and self._loading:
                self._queued[workload.name] = workload
            elif workload.hardware.device == "cuda":
                (folder / "gpus").unlink(missing_ok=True)  # left by a launch that failed
                self._waiting_for_gpus[workload.name] = workload
                self._hand_out_gpus()
            else:
                self._launch(workload)
        return HOST

    def names(self) -> set[str]:
        return {folder.name for folder in self._root.iterdir()}

    def observe(self, name: str) -> Observation:
        with self._lock:
            if name in self._queued:
                return Observation("pending", code="starting")
            # Only a look at a waiting workload launches any, so that a failed launch cannot make `stop` raise.
            if name in self._waiting_for_gpus:
                self._hand_out_gpus()
            if name in self._waiting_for_gpus:
                return Observation("pending", WAITING_FOR_GPU, "queued")
        pid = self._pid(name)
        if pid is None:
            return Observation("absent")
        child = self._children.get(name)
        # A workload that an earlier server started is not our child, so it is looked up by its pid.
        running = child.poll() is None if child else _is_workload(pid, name)
        if running:
            return Observation("running")
        if child and child.returncode < 0:
            cause = ", perhaps for lack of memory" if child.returncode == -signal.SIGKILL else ""
            return Observation("exited", f"it was killed by signal {-child.returncode}{cause}")
        output = self._log_tail(name)
        last_line = output.rpartition("\n")[2][:500]
        return Observation("exited", f"it exited: {last_line}" if last_line else "it exited", output=output)

    def stop(self, name: str) -> None:
        with self._lock:
            self._queued.pop(name, None)
            self._waiting_for_gpus.pop(name, None)
        if (pid := self._pid(name)) is not None:
            exited = self.observe(name).state == "exited"
            child = self._children.get(name)
            succeeded = child and child.returncode == 0
            if exited and not succeeded and (tail := self._log_tail(name)):
                log.warning("The last output of %s:\n%s", name, tail)
            self._kill_group(name, pid)
        self._children.pop(name, None)
        with self._lock:
            (self._root / name / "gpus").unlink(missing_ok=True)
        remove_tree(self._root / name)

    def close(self) -> None:
        with self._lock:
            self._waiting_for_gpus.clear()
        for name in self.names():
            self.stop(name)
        if self._fork_server:
            self._forks = False
            self._fork_server.close()

    def _can_fork(self, workload: Workload) -> bool:
        return self._forks and workload.hardware.device == "cpu" and workload.arguments[0] == "-m"

    def _launch_when_ready(self, fork_server: ForkServer) -> None:
        try:
            fork_server.wait_until_ready()
        except ForkServerError as error:
            if self._forks:  # otherwise `close` ended the fork server on purpose
                log.warning("Workloads will start more slowly, since the fork server failed: %s", error)
            self._forks = False
        with self._lock:
            queued, self._queued = self._queued, {}
            self._loading = False
            for workload in queued.values():
                self._launch(workload)

    def _hand_out_gpus(self) -> None:
        """Launch the waiting workloads for which GPUs are free."""
        self._gpus = self._gpus or LocalGpus.find()
        held = [gpu for file in self._root.glob("*/gpus") for gpu in file.read_text().split()]
        for name, gpus in self._gpus.assign(self._waiting_for_gpus.values(), held).items():
            (self._root / name / "gpus").write_text(" ".join(gpus))
            self._launch(self._waiting_for_gpus.pop(name), gpus)

    def _launch(self, workload: Workload, gpus: Sequence[str] = ()) -> None:
        folder = self._root / workload.name
        environment = _environment(workload, gpus)
        # The name is on the command line, to tell the process from a later process with the same pid.
        command = [sys.executable, "-P", "-X", f"workload={workload.name}", *workload.arguments]
        child: subprocess.Popen[bytes] | _Forked | None = None
        if self._fork_server and self._can_fork(workload):
            with suppress(ForkServerError):
                pid = self._fork_server.start(command, folder / "work", folder / "log", environment)
                child = _Forked(self._fork_server, pid, workload.name)
        if not child:
            with (folder / "log").open("ab") as output:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder / "work",
                    env=environment,
                    start_new_session=True,
                )
        self._children[workload.name] = child
        (folder / "pid.partial").write_text(str(child.pid))
        (folder / "pid.partial").replace(folder / "pid")

    def _kill_group(self, name: str, pid: int) -> None:
        """Kill a workload's process group and wait for it to end, unless the pid now belongs to another process."""
        from_earlier_boot = (self._root / name / "pid").stat().st_mtime < psutil.boot_time()
        if from_earlier_boot or (_command(pid) and not _is_workload(pid, name)):
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        deadline = time.monotonic() + STOP_SECONDS
        while _group_lives(pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        if child := self._children.get(name):
            child.poll()  # reaps the zombie process

    def _pid(self, name: str) -> int | None:
        try:
            return int((self._root / name / "pid").read_text())
        except (FileNotFoundError, ValueError):  # a power cut can leave the file empty
            return None

    def _log_tail(self, name: str) -> str:
        with (self._root / name / "log").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
            return file.read().decode(errors="replace").strip()


class _Forked:
    """A workload that the fork server started, with the part of `Popen` that is used here."""

    def __init__(self, server: ForkServer, pid: int, name: str) -> None:
        self.pid = pid
        self.returncode = 0
        self._server = server
        self._name = name
        self._ended = False
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            if not self._ended and not _is_workload(self.pid, self._name):
                self.returncode = self._server.reap(self.pid) or 0
                self._ended = True
            return self.returncode if self._ended else None


def _is_workload(pid: int, name: str) -> bool:
    return f"workload={name}" in _command(pid)


def _command(pid: int) -> list[str]:
    """Return the words of a process's command line. A forked workload has them all in one string."""
    try:
        return " ".join(psutil.Process(pid).cmdline()).split()
    except psutil.Error:
        return []


def _group_lives(group: int) -> bool:
    """Return whether any process of the group is alive. A large process dies slowly, and holds memory until then."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _environment(workload: Workload, gpus: Sequence[str] = ()) -> dict[str, str]:
    patterns = INHERITED.split()
    inherited = {k: v for k, v in os.environ.items() if any(fnmatchcase(k, pattern) for pattern in patterns)}
    return {**DEFAULTS, **inherited, "CUDA_VISIBLE_DEVICES": ",".join(gpus), **workload.environment}
