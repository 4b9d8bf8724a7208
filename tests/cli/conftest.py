import json
import os
import subprocess
import sys

import pytest

from tests.support import tasks


@pytest.fixture
def tunery(server, tenant, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(2)))
    (tmp_path / "grader.py").write_text(tasks.LETTERS)

    def run(*arguments, code=0, **variables):
        environment = {**os.environ, "TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key, **variables}
        command = [sys.executable, "-m", "tunery", *arguments]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert 'Traceback (most recent call last):\n  File "/' not in done.stderr
        return done

    return run
