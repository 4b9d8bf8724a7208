"""Steps a minute with tools whose delays have a long tail, beside a commit that plays episodes in lockstep.

The target is 2x. The tools are an OpenEnv server's (`slow_game`), whose calls that commit makes in parallel too.
A short supervised job first teaches the model to answer with one digit, so that it takes all its turns.

Each commit's own interpreter runs this module, which reads JSON from its argument and prints its paces as JSON.
"""

import json
import random
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import httpx

from benchmarks.asynchronous.timing import pace, print_paces, run_job
from benchmarks.training_pool.release import ROOT, interpreter_of
from tests.support.server import Server
from tests.support.tasks import REAL_MODEL
from tunery import Environment

STEPS = 6
GROUP = 16
TURNS = 4
OPENING = [{"role": "system", "content": "Play."}, {"role": "user", "content": "Guess my digit."}]


def teach(tenant):
    """Return a model that answers every turn with one digit."""
    rng = random.Random(0)
    examples = []
    for _ in range(16):
        messages = list(OPENING)
        for _ in range(TURNS):
            messages += [{"role": "assistant", "content": str(rng.randrange(10))}, {"role": "user", "content": "No."}]
        examples.append({"messages": messages[:-1]})
    settings = {"batch_size": 2, "max_steps": 8, "learning_rate": 2e-3, "seed": 1}
    job, _ = run_job(tenant, model=REAL_MODEL, method="supervised", data=examples, **settings)
    return job.fine_tuned_model


def train(tenant, model, url, steps, max_staleness):
    job, metrics = run_job(
        tenant,
        model=model,
        data=[{"messages": OPENING, "job": f"{tenant.id}/{max_staleness}", "game": game} for game in range(steps)],
        environment=Environment(f"openenv:{url}", text_action="text", max_turns=TURNS, max_seconds=60, max_sessions=64),
        seed=1,
        max_steps=steps,
        eval_interval=steps,
        batch_size=1,
        group_size=GROUP,
        max_completion_tokens=4 * TURNS,
        learning_rate=1e-6,  # so that every step has the same work
        **{"max_staleness": max_staleness} if max_staleness else {},
    )
    episodes = [each for step in range(1, steps + 1) for each in tenant.sdk.jobs.rollouts(job, step=step)]
    turns = fmean(sum(turn["role"] == "assistant" for turn in episode.turns) for episode in episodes)
    if turns < 0.9 * TURNS:
        raise SystemExit(f"The model took only {turns:.1f} of its {TURNS} turns, on average.")
    return pace(job, metrics) | {"turns": turns}


def measure_side(folder, url, steps, stalenesses):
    with Server(Path(folder), allowed_destinations=url) as server:
        tenant = server.tenant()
        model = teach(tenant)
        return [train(tenant, model, url, steps, most) for most in stalenesses]


def run_side(python, **orders):
    command = [python, "-m", "benchmarks.asynchronous.tools", json.dumps(orders, default=str)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def slow_game(median_delay):
    """Run the game's server, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        game = Path(__file__).with_name("slow_game.py")
        command = [ROOT / "infra/openenv", game, str(listener.fileno()), str(median_delay)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                httpx.get(f"{url}/schema", timeout=300, trust_env=False).raise_for_status()
                yield url
            finally:
                process.kill()


def measure(folder, steps, arguments):
    old_python = interpreter_of(arguments.against, folder / "release")
    with slow_game(arguments.median_delay) as url:
        (old,) = run_side(old_python, folder=folder / "old", url=url, steps=steps, stalenesses=[0])
        at_0, at_2 = run_side(sys.executable, folder=folder / "new", url=url, steps=steps, stalenesses=[0, 2])
    turns = ", ".join(f"{each['turns']:.2f}" for each in (old, at_0, at_2))
    print(f"{steps} steps of {GROUP} episodes, with a median delay of {arguments.median_delay} s.")
    print(f"The mean numbers of turns were {turns}.")
    print_paces({f"lockstep ({arguments.against})": old, "max_staleness 0": at_0, "max_staleness 2": at_2})


if __name__ == "__main__":
    print(json.dumps(measure_side(**json.loads(sys.argv[1]))))
