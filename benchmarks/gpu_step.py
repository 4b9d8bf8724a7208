"""On a GPU: samples trained on in a second, beside TRL's AsyncGRPOTrainer. It has never been run on one.

Each side has a process and a vLLM of its own, both on the first GPU, and sends vLLM only the adapter. Both train
a rank-16 LoRA in bfloat16 on 8 prompts x 8 samples of up to 256 tokens, with a random reward. The first three steps
are not timed. TRL also samples while it learns, from weights up to four steps old, and downloads its attention
kernel from the Hub.

    tunery install-vllm && pip install kernels && python -m benchmarks.gpu_step [a shipped model's id]
"""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tunery.catalog.shipped import DIMENSIONS, SHIPPED
from tunery.core.compute.local_tools import find_vllm
from tunery.core.settings import Settings
from tunery.demo import parcels
from tunery.engine.replica.commands import rollout_command, vllm_environment
from tunery.engine.replica.sizing import measure_memory
from tunery.memory.demand import TrainingDemand
from tunery.memory.training import plan_training
from tunery.schemas.attempts import SoleJob, TrainingPoolSpec
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.messages import Message
from tunery.schemas.pool_operations import Create
from tunery.schemas.pool_tickets import Ticket
from tunery.weights import model_folder

WARM_UP, STEPS = 3, 13
PROMPTS, GROUP, TOKENS = 8, 8, 256
PORT = 8765
LONGEST_PROMPT = 256
SETTINGS = Hyperparameters(learning_rate=1e-6, max_completion_tokens=TOKENS, batch_size=PROMPTS, group_size=GROUP)
JOB = SoleJob(
    method="reinforcement", hyperparameters=SETTINGS, longest_prompt=LONGEST_PROMPT, open_ended=False, warm_start=False
)
ROWS = [row["messages"] for row in parcels.rows("training", 1800)]


def reward(completions, **_):
    return [random.random() for _ in completions]


def planned(entry):
    """Return a job's memory plan and the card, so that both sides' vLLM gets the share that a job's would."""
    capacity, card = measure_memory(entry.hardware, None)
    demand = TrainingDemand.of(entry, DIMENSIONS[entry.source], JOB)
    plan = plan_training(demand, capacity, with_vllm=True)
    if not plan.vllm:
        sys.exit(f"The {card.name} has no room for vLLM beside {entry.id}. Name a smaller model.")
    return plan, card


def tunery_steps(entry, vllm):
    """Return when each step ended, and how many samples it had."""
    from tunery.engine.model import load_model
    from tunery.engine.tokens import SamplingParams
    from tunery.learner.steps.grpo import Learner
    from tunery.runner.rollouts.sampler import PoolSampler, TextModel
    from tunery.training_pool.meter import Meter
    from tunery.training_pool.operations import Adapter, Pool
    from tunery.training_pool.turns import Turns
    from tunery.training_pool.vllm.leader import open_vllm_sampler

    plan, card = planned(entry)
    model = load_model(entry, plan.hardware)
    spec = TrainingPoolSpec(base_model=entry, key="", vllm_command=vllm, sole_job=JOB)
    meter = Meter()
    steps = []
    with open_vllm_sampler(spec, plan.layout, plan, card, model, meter, None, threading.Event(), lambda: None) as vllm:
        adapter = Adapter(Pool(model, vllm, meter, Turns(meter)), Ticket("job", "tenant"), Path.cwd() / "adapter")
        adapter.run(Create.for_job(SETTINGS, seed=0))
        learner = Learner(adapter.state, SETTINGS, corrects_mismatch=True)
        client = SimpleNamespace(sample=partial(sample_rows, adapter))
        sampler = PoolSampler(client, TextModel(entry, model.tokenizer, model.end_ids), vllm.batch_tokens)
        for step in range(STEPS):
            prompts = [model.tokenizer.render([Message(**turns[0])]) for turns in ROWS[step * PROMPTS :][:PROMPTS]]
            rows = [prompt for prompt in prompts for _ in range(GROUP)]
            answers = sampler.start(rows, SamplingParams(TOKENS, seed=step * 1000))
            rollouts = [answer.result().rollout(step, random.random()) for answer in answers]
            learner.step([rollouts[at : at + GROUP] for at in range(0, len(rollouts), GROUP)])
            steps.append((time.perf_counter(), len(rollouts)))
    return steps


def sample_rows(adapter, request):
    """Do what `PoolClient.sample` does, for an adapter in this process."""
    from tunery.training_pool.meter import Account
    from tunery.training_pool.sampling.types import Sampling, rows_of

    rows = rows_of(request)
    futures = [Future() for _ in rows]

    def answer(row, given):
        futures[row].set_result(given)

    def end(error):
        for future in futures:
            if not future.done():
                future.set_exception(error)

    adapter.start_sampling(Sampling(request, rows, Account("job", 0), threading.Event(), answer, end))
    return futures


def trl_steps(entry, vllm):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    folder = str(model_folder(entry))
    steps = []

    class Clock(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "batch/samples_per_step" in logs:
                steps.append((time.perf_counter(), logs["batch/samples_per_step"]))

    plan, card = planned(entry)
    command = rollout_command(vllm, entry, 16, PORT, plan=plan.vllm, card=card)
    command += ["--served-model-name", folder, "--max-loras", "6"]
    server = subprocess.Popen(command, env={**os.environ, **vllm_environment(""), "VLLM_SERVER_DEV_MODE": "1"})
    try:
        arguments = AsyncGRPOConfig(
            output_dir=".", dtype="bfloat16", max_steps=STEPS, per_device_train_batch_size=PROMPTS * GROUP,
            num_generations=GROUP, max_completion_length=TOKENS, chat_template_kwargs={"enable_thinking": False},
            vllm_server_base_url=f"http://127.0.0.1:{PORT}", save_strategy="no", report_to="none",
        )  # fmt: skip
        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        data = Dataset.from_dict({"prompt": ROWS})
        AsyncGRPOTrainer(folder, reward, arguments, data, peft_config=config, callbacks=[Clock()]).train()
    finally:
        server.terminate()
        server.wait()
    return steps


def samples_a_second(side, entry):
    vllm = find_vllm(Settings())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        (start, _), *timed = side(entry, vllm)[WARM_UP - 1 :]
    return sum(samples for _, samples in timed) / (timed[-1][0] - start)


def compare(model_id=None):
    entry = next(each for each in SHIPPED if each.hardware_profile == "gpu" and model_id in (None, each.id))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    rates = []
    for name, side in [("TRL's AsyncGRPOTrainer", trl_steps), ("Tunery", tunery_steps)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rates.append(process.submit(samples_a_second, side, entry).result())
        print(f"{name:<24} {rates[-1]:7.1f} samples a second on {entry.id}", flush=True)
    print(f"Tunery is {rates[1] / rates[0]:.2f}x as fast.")


if __name__ == "__main__":
    compare(*sys.argv[1:])
