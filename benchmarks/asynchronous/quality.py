"""Held-out scores after equal steps, at `max_staleness` 0 and 2. The target is a difference within the seeds' noise.

The task is to pick two facts out of a sentence. A score is the greedy answer's likeness to the right one, from 0 to 1,
on sentences whose names and cities training never saw.
"""

import random
from statistics import fmean, stdev

from benchmarks.asynchronous.timing import run_job
from tests.support.server import Server
from tests.support.tasks import REAL_MODEL

STEPS = 30
EVAL_INTERVAL = 10
PROMPTS = 2
GROUP = 8
TOKENS = 5
RATE = 2e-4
HELD_OUT = 40
NAMES = ["Anna", "Ben", "Carl", "Emma", "Frank", "Grace", "Henry", "Jack", "Kate", "Leo", "Mary", "Paul", "Rose", "Sam"]
CITIES = [
    "Paris",
    "London",
    "Rome",
    "Berlin",
    "Madrid",
    "Tokyo",
    "Cairo",
    "Delhi",
    "Boston",
    "Sydney",
    "Dublin",
    "Vienna",
]
SENTENCES = [
    "{name} sent {count} boxes to {city}.",
    "In {city}, {name} ordered {count} boxes.",
    "{count} boxes for {name} reached {city}.",
]
SOURCE = """
from difflib import SequenceMatcher

def grade(sample, item):
    return SequenceMatcher(None, sample["output_text"].strip(), item["answer"]).ratio()
"""


def rows(count, held_out):
    rng = random.Random(held_out)
    made = []
    for _ in range(count):
        name, city = (rng.choice(words[:4] if held_out else words[4:]) for words in (NAMES, CITIES))
        sentence = rng.choice(SENTENCES).format(name=name, city=city, count=rng.randrange(2, 10))
        messages = [{"role": "system", "content": "Reply as: city, name"}, {"role": "user", "content": sentence}]
        made.append({"messages": messages, "answer": f"{city}, {name}"})
    return made


def train(tenant, steps, seed, max_staleness):
    """Return the held-out scores by step, and the training steps' metrics."""
    _, metrics = run_job(
        tenant,
        model=REAL_MODEL,
        data=rows(steps * PROMPTS, held_out=False),
        validation=rows(HELD_OUT, held_out=True),
        grader={"type": "python", "source": SOURCE},
        seed=seed,
        max_steps=steps,
        eval_interval=EVAL_INTERVAL,
        batch_size=PROMPTS,
        group_size=GROUP,
        max_completion_tokens=TOKENS,
        learning_rate=RATE,
        max_staleness=max_staleness,
    )
    scores = {step["step"]: step["full_valid_mean_reward"] for step in metrics if "full_valid_mean_reward" in step}
    return scores, metrics[1:]


def measure(folder, steps, arguments):
    print(f"{steps} steps of {PROMPTS} prompts x {GROUP} answers. Scores on {HELD_OUT} held-out sentences, by step:")
    with Server(folder) as server:
        tenant = server.tenant()
        for most in (0, 2):
            runs = []
            for seed in range(1, arguments.seeds + 1):
                scores, metrics = train(tenant, steps, seed, most)
                runs.append(scores)
                mean_staleness = fmean(step["staleness"] for step in metrics)
                seen = f"staleness {mean_staleness:.2f}, at most {max(step['max_staleness'] for step in metrics)}"
                by_step = "  ".join(f"{step}: {score:.2f}" for step, score in scores.items())
                print(f"max_staleness {most}, seed {seed}  {by_step}  ({seen})", flush=True)
            if len(runs) > 1:
                columns = {step: [scores[step] for scores in runs] for step in runs[0]}
                means = "  ".join(f"{step}: {fmean(each):.2f}±{stdev(each):.2f}" for step, each in columns.items())
                print(f"max_staleness {most}, mean ± standard deviation  {means}", flush=True)
