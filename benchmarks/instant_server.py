"""Runs `tunery` with its gateway talking straight to the instant engine, as it does to a deployment's vLLM.

A shared vLLM on a CPU gets only a few requests at a time from its agent, which would hide what the gateway can relay.
"""

import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from tunery.serving.pools import replicas

ENGINE = Path(__file__).with_name("instant_engine.py")
# The arguments for `tests.support.server.Server`.
INSTANT = {"launcher": ["-P", __file__], "engine": "vllm", "vllm_command": ENGINE}


def engine_port(server_pid=None):
    commands = (child.cmdline() for child in psutil.Process(server_pid).children(recursive=True))
    command = next(command for command in commands if str(ENGINE) in command)
    return command[command.index("--port") + 1]


def main():
    through_agents = replicas.ready_replicas
    engine_url = cache(lambda: f"http://127.0.0.1:{engine_port()}")
    replicas.ready_replicas = lambda *pool: [replace(each, engine_url=engine_url()) for each in through_agents(*pool)]
    runpy.run_module("tunery", run_name="__main__")


if __name__ == "__main__":
    main()
