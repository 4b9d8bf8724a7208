"""Asks the installation's vLLM whether it can apply adapters to a model's architecture, without starting an engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tunery.engine.replica.commands import VLLM_EXTENSIONS
from tunery.runner.trial.verdicts import FailedError, InconclusiveError

SECONDS = 240


def require_vllm_support(vllm_command: str, folder: Path) -> None:
    """Raise `FailedError` if vLLM says that it cannot, and `InconclusiveError` if it gives no answer."""
    executable = shutil.which(vllm_command)
    python = Path(executable).resolve().with_name("python") if executable else None
    if not (python and python.exists()):
        raise InconclusiveError(f"{vllm_command} is not in a virtual environment's `bin` folder")
    command = [str(python), "-P", str(VLLM_EXTENSIONS / "tunery_model_check.py"), str(folder)]
    try:
        asked = subprocess.run(
            command, capture_output=True, text=True, timeout=SECONDS, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"}
        )
    except subprocess.TimeoutExpired:
        raise InconclusiveError(f"it gave no answer within {SECONDS} seconds") from None
    if asked.returncode:
        raise InconclusiveError(asked.stderr.strip().rpartition("\n")[2])
    if obstacle := json.loads(asked.stdout.strip().rpartition("\n")[2]):
        raise FailedError(f"cannot be served by this installation's vLLM: {obstacle}")
