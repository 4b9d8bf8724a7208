"""Measures the grader audit on a corpus: how many flawed graders it catches, and how many sound ones it accuses."""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.audit_corpus import flawed, held_out, sound, tasks
from tunery.datasets.rows import Row
from tunery.graders.audit.run import audit
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Host
from tunery.schemas.audits import AuditRequest
from tunery.sdk.grader_source import wire_grader

EXAMPLES = 3
TASKS = tasks.TASKS | held_out.TASKS
CORPORA = {"development": (flawed.FLAWED, sound.SOUND), "held-out": (held_out.FLAWED, held_out.SOUND)}


def report(entry, folder, examples):
    """Audit one of the corpus's graders, given `examples` answers marked good."""
    task = TASKS[entry.task]
    marked = [{"row": at + 1, "answer": task.good(row), "label": "good"} for at, row in enumerate(task.rows[:examples])]
    request = AuditRequest(grader=wire_grader(entry.grader), file="rows", examples=marked)
    rows = [Row(line, json.dumps(row)) for line, row in enumerate(task.rows, start=1)]
    return audit(request, rows, Host(LocalSandboxes(folder), 5, call=None))


def measure(corpus, examples, folder):
    """Return the audits of the flawed graders that passed, and those of the sound graders that failed, by name."""
    flawed_entries, sound_entries = CORPORA[corpus]
    missed = {entry.name: result for entry in flawed_entries if (result := report(entry, folder, examples)).passed}
    accused = {entry.name: result for entry in sound_entries if not (result := report(entry, folder, examples)).passed}
    return missed, accused


if __name__ == "__main__":
    for corpus, count in itertools.product(sys.argv[1:] or CORPORA, (0, EXAMPLES)):
        with tempfile.TemporaryDirectory() as scratch:
            missed, accused = measure(corpus, count, Path(scratch))
        bad, good = map(len, CORPORA[corpus])
        print(f"{corpus}, {count} examples: caught {bad - len(missed)} of {bad}, accused {len(accused)} of {good}")
        for name, result in (missed | accused).items():
            print(f"  {name}: {[(finding.message, finding.answer) for finding in result.findings[:2]]}")
