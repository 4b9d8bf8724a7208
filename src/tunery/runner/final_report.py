"""Ends a workload that has no attempt to post its result to, such as the doctor's or a model's trial."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pydantic import BaseModel

TERMINATION_LOG = Path("/dev/termination-log")  # where Kubernetes reads a pod's final message


def exit_with_report(report: BaseModel) -> NoReturn:
    """Make the report the workload's last line of output, which `core.compute.one_off` reads, and exit."""
    report_json = report.model_dump_json()
    if TERMINATION_LOG.exists():
        with suppress(OSError):
            TERMINATION_LOG.write_text(report_json)
    print(f"\n{report_json}", flush=True)
    os._exit(0)  # tearing torch down takes seconds, and may print
