import json
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

import pytest

from tests.support import tasks
from tunery.cli.main import main


@pytest.fixture
def tunery(server, tenant, tmp_path, capsys):
    """Runs a command's entry point in this process, or with `apart` as a process of its own, which takes a second."""
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(2)))
    (tmp_path / "grader.py").write_text(tasks.LETTERS)

    def here(arguments, environment):
        capsys.readouterr()
        command_line = patch.object(sys, "argv", ["tunery", *arguments])
        with chdir(tmp_path), patch.dict(os.environ, environment), command_line, pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    def run(*arguments, code=0, apart=False, **variables):
        environment = {**os.environ, "TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key, **variables}
        if apart:
            command = [sys.executable, "-m", "tunery", *arguments]
            done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        else:
            done = here(list(map(str, arguments)), environment)
        assert done.returncode == code, done.stderr
        assert 'Traceback (most recent call last):\n  File "/' not in done.stderr
        return done

    return run
