"""Runs a training pool's real replica with no control plane, and trains an adapter on it as a runner would.

    python -m benchmarks.gpu_check.replica FOLDER

It reads a `Work` from the folder, and leaves there the adapter's files and what it `Found`.
"""

import asyncio
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import torch
from pydantic import BaseModel

from benchmarks.gpu_check.errors import rms
from tunery.runner.pool_client import PoolClient
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import EventReport, PoolAccess, TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.group import ranks
from tunery.training_pool.group.leader import Group
from tunery.training_pool.loading import open_pool
from tunery.training_pool.process import set_up_process
from tunery.training_pool.replica import serve_pool

# The weights stay as they are, and the optimiser's first moment is then the whole gradient.
UPDATE = wire.OptimStep(learning_rate=0, beta1=0, max_gradient_norm=None)


class Work(BaseModel):
    spec: TrainingPoolSpec
    adapter: Path
    sample: wire.Sample
    learn: wire.ForwardBackward


class Found(BaseModel):
    layout: PoolLayout
    notices: list[EventReport]
    sampler_error: float  # against the learner's log-probabilities, as a share of the adapter's effect
    sampling_seconds: float
    learning_seconds: float
    weight_bytes: list[int]  # by rank
    peak_bytes: list[int]


class _Attempt:
    """Takes the place of the control plane, and only notes when the replica is ready."""

    def __init__(self):
        self.ready = threading.Event()

    def send_heartbeat(self):
        self.ready.set()

    def post(self, route, body):
        print(route, body, file=sys.stderr)

    def progress(self):
        pass


def main(folder):
    os.chdir(folder)
    set_up_process()
    work = Work.model_validate_json(Path("work.json").read_bytes())
    attempt = _Attempt()
    stopping = threading.Event()
    with ExitStack() as stack:
        group = stack.enter_context(Group(attempt, work.spec, stopping)) if work.spec.gpus.count > 1 else None
        pool = open_pool(attempt, work.spec, stack, stopping, group)
        threading.Thread(target=_run_and_exit, args=[work, attempt, pool, group], daemon=True).start()
        asyncio.run(serve_pool(attempt, work.spec, pool, stopping, group))


def _run_and_exit(work, attempt, pool, group):
    """End the process as the control plane would, without notice. Its parent ends whatever it has started."""
    try:
        attempt.ready.wait()
        Path("found.json").write_text(_run(work, attempt.ports.engine, pool, group).model_dump_json())
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run(work, port, pool, group):
    def create(name, start):
        access = PoolAccess(url=f"http://127.0.0.1:{port}", token=Ticket(name, name).signed(work.spec.key))
        client = PoolClient(access, lambda: None)
        client.create(wire.Create.for_job(work.spec.sole_job.hyperparameters, 0, bool(start)), start)
        return client

    def sample():
        return [client.result(row) for row in client.sample(work.sample)]

    def learn():
        client.forward_backward(work.learn)
        client.optim_step(UPDATE)

    client = create("trained", work.adapter)
    answers = sample()
    learn()
    client.save(Path("adapter"))
    sampling_seconds = _seconds(sample)
    learning_seconds = _seconds(learn)
    layout = group.layout if group else PoolLayout()
    followers = [_next_status(group, rank) for rank in range(1, layout.learner_ranks)]
    peak = ranks.peak_bytes(ranks.device_of(0, work.spec))
    return Found(
        layout=layout,
        notices=pool.notices,
        sampler_error=_sampler_error(work.sample, answers, client, create("untrained", None)),
        sampling_seconds=sampling_seconds,
        learning_seconds=learning_seconds,
        weight_bytes=[ranks.weight_bytes(pool.model), *(status.weight_bytes for status in followers)],
        peak_bytes=[peak, *(status.peak_bytes for status in followers)],
    )


def _sampler_error(request, answers, trained, untrained):
    """Compare the log-probabilities of each prompt's first answer with the learner's."""
    firsts = answers[:: request.prompts[0].count]
    data = [datum(prompt.token_ids, each.token_ids) for prompt, each in zip(request.prompts, firsts, strict=True)]
    learned, base = (_flat(client.forward(wire.Forward(data=data)).logprobs) for client in (trained, untrained))
    return rms(_flat(each.logprobs for each in firsts) - learned) / rms(base - learned)


def datum(prompt, answer, **values):
    positions = range(len(prompt) - 1, len(prompt) + len(answer) - 1)
    return wire.Datum(token_ids=prompt + answer[:-1], positions=positions, targets=answer, values=values)


def _flat(rows):
    return torch.tensor([value for row in rows for value in row])


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _next_status(group, rank):
    """Return a status that the rank began to write after this call. Its silence would end the whole process."""
    wanted = group.statuses[rank].number + 4 if rank in group.statuses else 4
    while rank not in group.statuses or group.statuses[rank].number < wanted:
        time.sleep(0.1)
    return group.statuses[rank]


if __name__ == "__main__":
    main(sys.argv[1])
