"""Measures asynchronous rollouts on SmolLM2-135M-Instruct, through a real server and the SDK.

    python -m benchmarks.asynchronous [grader] [tools] [quality] [--steps N] [--seeds N] [--median-delay SECONDS]

Each part's module describes its method.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.asynchronous import grader, quality, tools

PARTS = {"grader": grader, "tools": tools, "quality": quality}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--steps", type=int, metavar="N", help="steps in each job (default: each part's own)")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="for `quality` (default: %(default)s)")
    parser.add_argument("--against", default="650b4f9", metavar="COMMIT", help="for `tools` (default: %(default)s)")
    parser.add_argument("--median-delay", type=float, default=0.3, help="for `tools` (default: %(default)s seconds)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}. Choose from {', '.join(PARTS)}")
    return arguments


if __name__ == "__main__":
    arguments = parse_arguments()
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name].measure(Path(folder), arguments.steps or PARTS[name].STEPS, arguments)
        print()
