"""Installs and finds vLLM on this machine, in a virtual environment of its own, and measures the GPU's memory."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.resources import as_file, files
from pathlib import Path

from tunery.core.compute.local_gpus import first_card
from tunery.core.errors import StartupError
from tunery.core.settings import Settings

NVIDIA_DEVICE = Path("/dev/nvidiactl")
# vLLM goes inside Tunery's own environment, so that it is found with no setting and removed along with Tunery.
VLLM_FOLDER = Path(sys.prefix, "vllm")


def install_vllm(folder: Path) -> Path:
    """Install the pinned vLLM into an environment of its own, and return its command. Repeating this is harmless."""
    if subprocess.run([sys.executable, "-m", "venv", str(folder)]).returncode:
        raise StartupError(f"{folder} could not be made. Choose another --folder.")
    with as_file(files("tunery") / "engine/vllm.txt") as requirements:
        install = [f"{folder}/bin/python", "-m", "pip", "install", "--requirement", str(requirements)]
        if subprocess.run(install).returncode:
            raise StartupError(
                "pip could not install vLLM. It needs Linux and about 15 GB of disk, and its own error is above."
            )
    return folder / "bin/vllm"


def find_vllm(settings: Settings) -> str:
    """Return vLLM's absolute path, since workloads run in other folders and vLLM's environment is not activated."""
    search_path = os.pathsep.join([str(VLLM_FOLDER / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path()])
    executable = shutil.which(settings.vllm_command, path=search_path)
    if not executable:
        advice = "Run `tunery install-vllm`, or set TUNERY_VLLM_COMMAND."
        raise StartupError(f"{settings.vllm_command} was not found. {advice}")
    return str(Path(executable).absolute())


def with_local_tools(settings: Settings) -> Settings:
    """Fill in the settings that follow from this machine: where vLLM is, and how much memory the GPU has."""
    detected: dict[str, object] = {}
    if settings.runs_vllm_here:
        detected["vllm_command"] = command = find_vllm(settings)
        if Path(command).is_relative_to(VLLM_FOLDER):  # that build of vLLM runs only on CUDA
            detected["cpu_engine"] = settings.cpu_engine or "embedded"
    if settings.compute == "local" and NVIDIA_DEVICE.exists() and (card := first_card()):
        detected["gpu_memory"] = settings.gpu_memory or card.total_bytes
        if settings.training_gpus > card.count:
            raise StartupError(
                f"TUNERY_TRAINING_GPUS is {settings.training_gpus}, and the server can see only {card.count}. "
                "Lower it, or check CUDA_VISIBLE_DEVICES."
            )
    return settings.model_copy(update=detected)
