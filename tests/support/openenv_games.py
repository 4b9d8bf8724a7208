"""Small environments on the real OpenEnv server, each under a path of its own. `infra/openenv` runs this file.

Its argument is the file descriptor of a listening socket. `/sessions` tells how many environments are open.
"""

import sys
import time
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from pydantic import Field, field_validator

KEY = "sk-games"
open_games = set()


class Guess(Action):
    """Guess the number."""

    number: int = Field(description="From 1 to 9.")

    @field_validator("number")
    @classmethod
    def _refuse_negative(cls, number):
        if number < 0:
            raise ValueError("too low")
        return number


class Hint(Observation):
    hint: str
    rules: str = ""


class Guessing(Environment):
    """A wrong guess costs 0.25, and the right one earns 1. The guesses 13, 14 and 15 stage faults."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__()
        open_games.add(self)

    def reset(self, seed=None, secret=None, rules=""):
        if secret == "broken":
            raise ValueError("There is no such game.")
        self.secret = secret or seed % 9 + 1
        return Hint(hint="Guess.", rules=rules, metadata={"secret": self.secret})

    def step(self, action):
        if action.number == 13:
            raise ValueError("Unlucky.")
        if action.number == 14:
            time.sleep(3)
        if action.number == 15:
            return Hint(hint="x" * 3_000_000)
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1, done=True)
        return Hint(hint="Higher." if action.number < self.secret else "Lower.", reward=-0.25)

    def close(self):
        open_games.discard(self)


class Move(Action):
    """An action of the environment's own, whose fields have the names of MCP's."""

    type: Literal["dig", "rest"]
    tool_name: str = "spade"


class Garden(Environment):
    state = State()

    def reset(self):
        return Hint(hint="Dig.")

    def step(self, action):
        return Hint(hint=f"You {action.type} with a {action.tool_name}.", reward=1, done=True)


class Shop(MCPEnvironment):
    """Paying earns as much as there is in the basket, and ends the episode."""

    state = State()

    def __init__(self):
        tools = FastMCP("shop")
        self.basket = 0

        @tools.tool
        def add(count: int) -> dict:
            """Put apples in the basket."""
            self.basket += count
            return {"apples": self.basket}

        @tools.tool
        def pay() -> str:
            """Pay and leave."""
            return "Thank you."

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"task": "Buy apples."})

    async def step_async(self, action):
        observation = await super().step_async(action)
        if getattr(action, "tool_name", None) == "pay":
            observation.reward = self.basket
            observation.done = True
        return observation

    def _step_impl(self, action):
        raise TypeError("Call a tool.")


def needing_key(inner):
    async def app(scope, receive, send):
        if (b"authorization", f"Bearer {KEY}".encode()) not in scope["headers"]:
            raise PermissionError
        await inner(scope, receive, send)

    return app


def redirecting_sessions(inner):
    async def app(scope, receive, send):
        await (RedirectResponse("/guess/ws") if scope["type"] == "websocket" else inner)(scope, receive, send)

    return app


app = FastAPI()
app.get("/sessions")(lambda: len(open_games))
app.mount("/guess", create_app(Guessing, Guess, Hint))  # one session at a time, which is OpenEnv's default
app.mount("/three", create_app(Guessing, Guess, Hint, max_concurrent_envs=3))
app.mount("/shop", create_app(Shop, CallToolAction, CallToolObservation))
app.mount("/garden", create_app(Garden, Move, Hint))
app.mount("/private", needing_key(create_app(Guessing, Guess, Hint)))
app.mount("/moved", redirecting_sessions(create_app(Guessing, Guess, Hint)))
uvicorn.run(app, fd=int(sys.argv[1]), log_level="critical")
