"""Routes customers' messages to queues: a supervised job teaches the labels, and GRPO then sharpens them.

    python examples/sft_then_grpo.py train.csv test.csv

Each file has the columns `text` and `queue`. It needs a running server and TUNERY_API_KEY.
"""

import csv
import sys

from tunery import Tunery

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUPERVISED_ROWS = 256


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def grade(sample, item):
    return float(sample["output_text"].strip() == item["completion"])


training, held_out = map(read, sys.argv[1:])
instruction = f"Name the queue for this message, in one word: {', '.join(sorted({row['queue'] for row in training}))}."
training, held_out = (
    [{"prompt": f"{instruction}\n\n{row['text']}", "completion": row["queue"]} for row in rows]
    for rows in (training, held_out)
)
client = Tunery()


def report(name, model):
    evaluation = client.evaluations.create(
        models=[model], data=held_out, grader=grade, max_completion_tokens=6, concurrency=16
    )
    print(
        f"{name}: {client.evaluations.wait(evaluation).results[0].score.mean:.1%} of {len(held_out)} held-out messages"
    )


taught = client.jobs.create(model=BASE, data=training[:SUPERVISED_ROWS], method="supervised", seed=1)
taught = client.jobs.wait(taught, progress=True)
report("After supervised training", taught.fine_tuned_model)

settings = {"max_steps": 30, "batch_size": 8, "learning_rate": 1e-4, "max_completion_tokens": 6}
job = client.jobs.create(
    model=taught.fine_tuned_model, data=training[SUPERVISED_ROWS:], grader=grade, seed=1, **settings
)
report("After GRPO", client.jobs.wait(job, progress=True).fine_tuned_model)
