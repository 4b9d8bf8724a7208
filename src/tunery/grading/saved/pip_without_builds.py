"""Runs pip so that it can start no other program, and so can build no package.

pip's `--only-binary` does not cover a source package that a wheel names by URL as its own requirement. Building one
would run its code outside the sandbox.
"""

import runpy
import sys


def _refuse_programs(event: str, _: object) -> None:
    if event == "subprocess.Popen":
        raise PermissionError("a package would have to be built from source")


if __name__ == "__main__":
    sys.addaudithook(_refuse_programs)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
