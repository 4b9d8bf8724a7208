"""How many flawed graders the audit catches, and how many sound ones it accuses."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.audit_corpus.flawed import FLAWED
from benchmarks.audit_corpus.sound import SOUND
from benchmarks.audit_corpus.tasks import TASKS
from tunery.datasets.rows import Row
from tunery.graders.audit.run import audit
from tunery.graders.types import Host
from tunery.schemas.audits import AuditRequest
from tunery.sdk.grader_source import wire_grader

EXAMPLES = 3


def report(entry, folder, examples):
    task = TASKS[entry.task]
    marked = [{"row": at + 1, "answer": task.good(row), "label": "good"} for at, row in enumerate(task.rows[:examples])]
    request = AuditRequest(grader=wire_grader(entry.grader), file="rows", examples=marked)
    rows = [Row(line, json.dumps(row)) for line, row in enumerate(task.rows, start=1)]
    return audit(request, rows, Host(folder, True, 5, call=None, bundle=None))


def measure(folder, examples):
    """The flawed graders that passed, and the sound ones that did not, each with its findings."""
    missed = {entry.name: found for entry in FLAWED if (found := report(entry, folder, examples)).passed}
    accused = {entry.name: found for entry in SOUND if not (found := report(entry, folder, examples)).passed}
    return missed, accused


if __name__ == "__main__":
    for count in (0, EXAMPLES):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            missed, accused = measure(Path(scratch), count)
        seconds = (time.monotonic() - started) / (len(FLAWED) + len(SOUND))
        print(f"With {count} answers marked good: caught {len(FLAWED) - len(missed)} of {len(FLAWED)} flawed graders,")
        print(f"and accused {len(accused)} of {len(SOUND)} sound ones, in {seconds:.1f} s each.")
        for name, found in (missed | accused).items():
            print(f"  {name}: {[(finding.message, finding.answer) for finding in found.findings[:2]]}")
