"""The child process of `scripts.py`. It takes a `grader.py` as input, and prints what the SDK would make of it."""

import json
import re
import sys
from typing import Any

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source.folders import MAIN_FILE
from tunery.sdk.grader_source.script_source import grader_fields

# The SDK's advice is to name the functions in the file's path. Here there is only the file's text.
_ADVICE_ABOUT_PATHS = re.compile(r"(Name the functions|Name one|Define each function there).*", re.S)
_ADVICE = "Define the reward functions at its top level, and list them plainly, as in reward_funcs = [first, second]."


def _read(source: str) -> dict[str, Any]:
    try:
        return grader_fields(source, MAIN_FILE) or {"source": source}
    except TuneryError as error:
        return {"problem": _ADVICE_ABOUT_PATHS.sub(_ADVICE, str(error))}


if __name__ == "__main__":
    json.dump(_read(json.load(sys.stdin)), sys.stdout)
