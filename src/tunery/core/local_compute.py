"""Workloads as child processes. Each leads a process group and has a folder, by which a new server adopts it."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import psutil

from tunery.core.compute import Observation, Workload
from tunery.graders.scratch import remove_tree
from tunery.schemas.models import HardwareProfile

log = logging.getLogger(__name__)

# What a workload needs to find its libraries, the model cache and the hub. No credential of ours is in it.
INHERITED = """
    PATH HOME LANG LC_* TMPDIR XDG_CACHE_HOME LD_LIBRARY_PATH HF_* SSL_CERT_* REQUESTS_CA_BUNDLE
    HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy OMP_* MKL_* OPENBLAS_* PYTORCH_* VLLM_*
"""
DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Workloads share the cores. With OpenMP's default wait, two at once each run many times slower than half speed.
    "GOMP_SPINCOUNT": "1000",
}
STOP_SECONDS = 5.0


class LocalCompute:
    workloads_download = True

    def __init__(self, root: Path) -> None:
        self._root = root
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        root.mkdir(parents=True, exist_ok=True)

    def refusal(self, hardware: HardwareProfile) -> str | None:
        if hardware.device == "cuda" and not Path("/dev/nvidiactl").exists():
            return "it needs a GPU, and this installation has none"
        return None

    def start(self, workload: Workload) -> str:
        folder = self._root / workload.name
        if not (folder / "pid").exists():
            (folder / "work").mkdir(parents=True, exist_ok=True)
            with (folder / "log").open("ab") as output:
                # The name is on the command line, to tell the process from a later one with the same id.
                child = self._children[workload.name] = subprocess.Popen(
                    [sys.executable, "-P", "-X", f"workload={workload.name}", *workload.arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder / "work",
                    env=_environment(workload),
                    start_new_session=True,
                )
            (folder / "pid.partial").write_text(str(child.pid))
            (folder / "pid.partial").replace(folder / "pid")
        return "127.0.0.1"

    def names(self) -> set[str]:
        return {folder.name for folder in self._root.iterdir()}

    def observe(self, name: str) -> Observation:
        if (pid := self._pid(name)) is None:
            return Observation("absent")
        child = self._children.get(name)
        if child.poll() is None if child else f"workload={name}" in _command(pid):
            return Observation("running")
        if child and child.returncode < 0:
            cause = ", perhaps for lack of memory" if child.returncode == -signal.SIGKILL else ""
            return Observation("exited", f"it was killed by signal {-child.returncode}{cause}")
        last_line = self._log_tail(name).rpartition("\n")[2][:500]
        return Observation("exited", f"it exited: {last_line}" if last_line else "it exited")

    def stop(self, name: str) -> None:
        if (pid := self._pid(name)) is not None:
            if self.observe(name).state == "exited" and (tail := self._log_tail(name)):
                log.warning("The last output of %s:\n%s", name, tail)
            self._kill_group(name, pid)
        self._children.pop(name, None)
        remove_tree(self._root / name)

    def close(self) -> None:
        for name in self.names():
            self.stop(name)

    def _kill_group(self, name: str, pid: int) -> None:
        command = _command(pid)
        from_earlier_boot = (self._root / name / "pid").stat().st_mtime < psutil.boot_time()
        if from_earlier_boot or (command and f"workload={name}" not in command):
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        if child := self._children.get(name):
            child.wait(STOP_SECONDS)
        deadline = time.monotonic() + STOP_SECONDS
        while _group_lives(pid) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _pid(self, name: str) -> int | None:
        try:
            return int((self._root / name / "pid").read_text())
        except (FileNotFoundError, ValueError):  # a power cut can leave it empty
            return None

    def _log_tail(self, name: str) -> str:
        with (self._root / name / "log").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
            return file.read().decode(errors="replace").strip()


def _command(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def _group_lives(group: int) -> bool:
    """A large process takes a while to die, and holds its memory until it has."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _environment(workload: Workload) -> dict[str, str]:
    patterns = INHERITED.split()
    inherited = {k: v for k, v in os.environ.items() if any(fnmatchcase(k, pattern) for pattern in patterns)}
    # TRL refuses to run where one process sees several GPUs.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    gpus = first_gpu if workload.hardware.device == "cuda" else ""
    return {**DEFAULTS, **inherited, "CUDA_VISIBLE_DEVICES": gpus, **workload.environment}
