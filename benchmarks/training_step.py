"""Seconds a step and peak memory of Tunery's sampler and learner, beside stock TRL's GRPOTrainer.

Both train the same LoRA on SmolLM2-135M-Instruct in float32, each in a process of its own, on 2 prompts x 8
samples of up to 32 tokens. The reward is random, so that no group is skipped. The first step is not timed.
"""

import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time

STEPS, PROMPTS, GROUP, TOKENS = 5, 2, 8, 32


def setting():
    from tunery.core.shipped import SHIPPED
    from tunery.demo import parcels
    from tunery.engine.model import load_model

    return load_model(SHIPPED[0]), [row["messages"] for row in parcels.rows("training", STEPS * PROMPTS)]


def tunery_step_ends():
    from tunery.engine.choice import Sampling
    from tunery.runner.learner import Learner
    from tunery.runner.sampler import sample
    from tunery.schemas.hyperparameters import Hyperparameters
    from tunery.schemas.messages import Message

    model, conversations = setting()
    learner = Learner(model, Hyperparameters(learning_rate=1e-6, max_completion_tokens=TOKENS), seed=0)
    prompts = [model.tokenizer.render([Message(**turn) for turn in turns]) for turns in conversations]
    for step in range(STEPS):
        batch = [prompt for prompt in prompts[step * PROMPTS : (step + 1) * PROMPTS] for _ in range(GROUP)]
        rollouts = [answer.rollout(step, random.random()) for answer in sample(model, batch, Sampling(TOKENS))]
        learner.step([rollouts[at : at + GROUP] for at in range(0, len(rollouts), GROUP)])
        yield time.perf_counter()


def trl_step_ends():
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    model, conversations = setting()
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    GRPOTrainer(
        model.network,
        lambda completions, **_: [random.random() for _ in completions],
        GRPOConfig(
            loss_type="grpo",
            max_steps=STEPS,
            per_device_train_batch_size=PROMPTS * GROUP,
            num_generations=GROUP,
            max_completion_length=TOKENS,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
        ),
        Dataset.from_dict({"prompt": conversations}),
        processing_class=model.tokenizer.inner,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return ends


SIDES = {"stock TRL": trl_step_ends, "Tunery": tunery_step_ends}


def measure(side):
    seconds = statistics.median(end - start for start, end in itertools.pairwise(SIDES[side]()))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))


def compare():
    results = {}
    for side in SIDES:
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, "TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            printed = subprocess.check_output([sys.executable, __file__, side], cwd=folder, env=environment)
        results[side] = seconds, gigabytes = json.loads(printed.splitlines()[-1])
        print(f"{side:<10} {seconds:5.1f} s a step  {gigabytes:4.1f} GB at the peak")
    (their_time, their_memory), (our_time, our_memory) = results.values()
    print(f"Tunery is {their_time / our_time:.1f}x as fast, in {our_memory / their_memory:.0%} of the memory.")


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else compare()
