"""The child process of `scripts.py`. It takes a `grader.py` as input, and prints what the SDK would make of it."""

import json
import re
import resource
import sys
from contextlib import suppress
from typing import Any

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source.folders import MAIN_FILE
from tunery.sdk.grader_source.script_source import grader_fields

# Following a script's names can take time and memory that grow with the square of its length.
MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 1024**3

# The SDK's advice is to name the functions in the file's path. Here there is only the file's text.
_ADVICE_ABOUT_PATHS = re.compile(r"(Name the functions|Name one|Define each function|If your function).*", re.S)
_ADVICE = "Define the reward functions at its top level, and list them plainly, as in reward_funcs = [first, second]."


def _read(source: str) -> dict[str, Any]:
    try:
        return grader_fields(source, MAIN_FILE) or {"source": source}
    except TuneryError as error:
        return {"problem": _ADVICE_ABOUT_PATHS.sub(_ADVICE, str(error))}


if __name__ == "__main__":
    for limit, value in [(resource.RLIMIT_CPU, MAX_CPU_SECONDS), (resource.RLIMIT_AS, MAX_MEMORY_BYTES)]:
        with suppress(ValueError):  # the limit is lower already, or macOS does not support it
            resource.setrlimit(limit, (value, value))
    json.dump(_read(json.load(sys.stdin)), sys.stdout)
