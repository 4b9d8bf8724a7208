"""The tutorial's commands, typed in order on the real model, print what the page shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ADMIN_KEY, Server

ROOT = Path(__file__).parents[2]
FILES = ROOT / "examples/tutorial"
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)


def without_figures(text):
    """Return the text without what differs from run to run: ids, keys, numbers and the widths of columns."""
    return " ".join(re.sub(r"\b(ft:|(ftjob|eval|group|key|tun)-)\S+|\d[\d.]*", "#", text).split())


def test_the_page_shows_the_files_as_they_are():
    shown = [text for language, text in BLOCKS if language == "python"]
    assert shown == [(FILES / name).read_text() for name in ("first_grader.py", "grader.py", "call.py")]


@pytest.mark.services
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_each_command_prints_what_the_page_shows(tmp_path):
    folder = shutil.copytree(FILES, tmp_path / "examples/tutorial")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"')
    saved_shell = tmp_path / "shell"
    saved_shell.touch()
    printed = ""
    everything = ""
    with Server(tmp_path / "data") as server:
        (folder / "call.py").write_text((FILES / "call.py").read_text().replace("http://127.0.0.1:8000", server.url))
        environment = os.environ | {"TUNERY_BASE_URL": server.url, "TUNERY_ADMIN_KEY": ADMIN_KEY, "COLUMNS": "200"}
        for language, text in BLOCKS[2:]:  # the first two start the server
            if language == "sh":
                # As the reader does, copy each id from the output above.
                typed = re.sub(r"=(\w+[-:])\.\.\.", lambda m, above=everything: "=" + latest(m[1], above), text)
                script = (
                    f'set -a; source {saved_shell}; cd "${{HERE:-.}}"\n{typed}\nHERE=$PWD; export -p > {saved_shell}'
                )
                done = subprocess.run(
                    ["bash", "-c", script],
                    cwd=tmp_path,
                    env=environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
                printed = done.stdout.decode()
                everything += printed
            elif language == "text":
                for line in text.splitlines():
                    if line != "..." and not line.startswith("  "):  # indented lines quote sampled answers
                        assert without_figures(line) in without_figures(printed), printed
    assert "\n4821\n" in everything


def latest(prefix, printed):
    return [each for each in re.findall(rf"\b{prefix}[\w:/-]{{20,}}", printed) if "ckpt" not in each][-1]
