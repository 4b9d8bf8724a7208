"""Steps a minute with a grader that waits for as long as a step computes. The target is 1.7x with `max_staleness`.

A step has one group, and the grader waits once for each group, so more workers cannot hide the wait.
"""

from statistics import median

from benchmarks.asynchronous.timing import pace, print_paces, run_job
from tests.support.server import Server
from tests.support.tasks import REAL_MODEL

STEPS = 20
CALIBRATION_STEPS = 7
GROUP = 16
TOKENS = 8
# Scores alternate, so that no group is skipped.
SOURCE = """
import time

def reward(completions, **kwargs):
    time.sleep({wait})
    return [place % 2 for place in range(len(completions))]
"""


def train(tenant, steps, wait, max_staleness=0):
    return run_job(
        tenant,
        model=REAL_MODEL,
        data=[{"prompt": f"Write a story about parcel {100 + number}."} for number in range(steps)],
        grader={"type": "python", "source": SOURCE.format(wait=wait), "functions": ["reward"]},
        seed=1,
        max_steps=steps,
        eval_interval=steps,
        batch_size=1,
        group_size=GROUP,
        max_completion_tokens=TOKENS,
        learning_rate=1e-6,  # so that every step has the same work
        grader_timeout_seconds=5 + wait,
        max_staleness=max_staleness,
    )


def measure(folder, steps, _):
    with Server(folder) as server:
        tenant = server.tenant()
        _, calibration = train(tenant, CALIBRATION_STEPS, 0)
        wait = median(step["seconds"] for step in calibration[2:])
        print(f"{steps} steps of {GROUP} answers of {TOKENS} tokens. The grader waits {wait:.2f} s.")
        print_paces({f"max_staleness {most}": pace(*train(tenant, steps, wait, most)) for most in (0, 1, 2)})
