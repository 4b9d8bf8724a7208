import subprocess
import sys

SCRIPT = """
import asyncio
from tunery.engine.forks import ReservedProcess

(reserved := ReservedProcess()).run(["sh", "-c", "until [ -e $GATE ]; do sleep 0.05; done; exit 7"], {"GATE": "go"})
asyncio.run(reserved.wait(0.3))
print(reserved.process.exitcode, flush=True)
asyncio.run(reserved.wait(60))
print(reserved.process.exitcode)
"""


def test_waiting_for_another_program_times_out_while_it_runs_and_ends_when_it_does(tmp_path):
    """In a process of its own, since forking needs one with no threads."""
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "None\n"
        (tmp_path / "go").touch()
        assert process.stdout.read() == "7\n"
