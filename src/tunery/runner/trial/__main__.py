"""Tries one model and reports the outcome: `python -m tunery.runner.trial TRIAL_FILE`."""

import signal
import sys
from pathlib import Path

from tunery.runner.final_report import exit_with_report
from tunery.runner.trial.workload import try_model
from tunery.schemas.model_trials import RUN_SECONDS, ModelTrial

if __name__ == "__main__":
    # The server that waits for the trial may die. A pod's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"The trial took more than {RUN_SECONDS} seconds."))
    signal.alarm(RUN_SECONDS)
    exit_with_report(try_model(ModelTrial.model_validate_json(Path(sys.argv[1]).read_bytes()), Path.cwd()))
