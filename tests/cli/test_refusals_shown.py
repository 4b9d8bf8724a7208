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
    assert shown.count("Qwen/Qwen3-8B cannot run: it needs a GPU") == 1


@pytest.mark.parametrize("more", [["--everything"], ["--where", "model=live"]])
def test_deleting_traffic_by_id_refuses_a_filter_as_well(tunery, more):
    assert "names one completion" in tunery("traffic", "delete", "chatcmpl-a", *more, code=2).stderr
