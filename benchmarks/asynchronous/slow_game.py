"""A game on the real OpenEnv server, whose steps have delays with a long tail. `infra/openenv` runs this file.

Its arguments are the file descriptor of a listening socket, and the median delay in seconds.
The nth episode of a row has the same delays in every job.
"""

import asyncio
import itertools
import math
import random
import sys
from collections import defaultdict

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

MEDIAN_SECONDS = float(sys.argv[2])
# The delays are log-normal: one in sixteen is over ten times the median.
SIGMA = 1.5
LONGEST_SECONDS = 40 * MEDIAN_SECONDS
episodes_of = defaultdict(itertools.count)


class Guess(Action):
    text: str


class Hint(Observation):
    hint: str


class SlowGame(Environment):
    """It never ends an episode. Rewards differ within a group, so that no group is skipped."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, job, game):
        self.place = next(episodes_of[job, game])
        self.random = random.Random(f"{game}/{self.place}")
        return Hint(hint="")

    def step(self, action):
        raise NotImplementedError("The server calls step_async.")

    async def step_async(self, action):
        await asyncio.sleep(min(LONGEST_SECONDS, self.random.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA)))
        return Hint(hint="No.", reward=self.place % 2)


uvicorn.run(create_app(SlowGame, Guess, Hint, max_concurrent_envs=256), fd=int(sys.argv[1]), log_level="critical")
