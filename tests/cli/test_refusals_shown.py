"""Commands say what they will not do, and why."""

import re

import pytest

from tests.support import tasks
from tunery.core.compute.local import NVIDIA_DEVICE


@pytest.mark.skipif(NVIDIA_DEVICE.exists(), reason="needs a machine without a GPU")
def test_models_list_says_which_models_cannot_run_and_why(tunery):
    shown = tunery("models", "list").stdout
    assert re.search(rf"^ ?{tasks.MODEL} .* yes +yes$", shown, re.MULTILINE)
    assert re.search(r"^ ?Qwen/Qwen3-8B .* no +no$", shown, re.MULTILINE)
    (reason,) = (line for line in shown.splitlines() if "cannot run: it needs a GPU" in line)
    assert reason.endswith(f"The same goes for {shown.count(' gpu ') - 1} more.")


@pytest.mark.parametrize("more", [["--everything"], ["--where", "model=live"]])
def test_deleting_traffic_by_id_refuses_a_filter_as_well(tunery, more):
    assert "names one completion" in tunery("traffic", "delete", "chatcmpl-a", *more, code=2).stderr
