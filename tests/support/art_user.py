"""An ART user's script, with only the base URL and the key changed. It runs in the client's own environment."""

import asyncio
import itertools
import json
import sys

import art
from art.serverless.backend import ServerlessBackend

SEEDS = itertools.count()


async def rollout(model):
    trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": "row 0"}])
    reply = await model.openai_client().chat.completions.create(
        model=model.get_inference_name(), messages=trajectory.messages(), max_completion_tokens=8, seed=next(SEEDS)
    )
    trajectory.messages_and_choices.append(choice := reply.choices[0])
    trajectory.reward = sum(c.isascii() and c.isalpha() for c in choice.message.content) / 8
    return trajectory


async def main(base_url, api_key):
    backend = ServerlessBackend(base_url=base_url, api_key=api_key)
    model = art.TrainableModel(
        name="letters", run_name="letters", project="tests", base_model="test/tiny", base_path="."
    )
    await model.register(backend)
    steps, rewards = [], []
    for _ in range(12):
        groups = await art.gather_trajectory_groups(
            art.TrajectoryGroup(rollout(model) for _ in range(16)) for _ in range(3)
        )
        result = await backend.train(model, groups, learning_rate=1e-2)
        await model.log(groups, metrics=result.metrics, step=result.step, split="train")
        steps.append(result.step)
        rewards.append(sum(each.reward for group in groups for each in group) / 48)
    await model.delete_checkpoints()
    await backend.delete(model)
    print(json.dumps({"steps": steps, "rewards": rewards}))


asyncio.run(main(*sys.argv[1:]))
