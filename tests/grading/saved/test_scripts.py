"""The server makes the same grader of a Python file as the SDK does."""

import pytest

from tunery.sdk.grader_source import wire_grader

pytestmark = pytest.mark.services
REWARD = "def brief(completions, **kwargs):\n    return [1] * len(completions)\n"


def read(tenant, source):
    return tenant.http.post("/v1/graders/read_script", json={"source": source}, timeout=300).json()


def test_a_training_script_keeps_only_its_reward_functions(tenant, tmp_path):
    side_effect = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    source = (
        f"{side_effect}import trl\n{REWARD}trl.GRPOTrainer('m', reward_funcs=[brief], reward_weights=[2]).train()\n"
    )
    (tmp_path / "grader.py").write_text(source)
    script = read(tenant, source)
    assert (script["functions"], script["weights"]) == (["brief"], [2]) and "trl" not in script["source"]
    assert script["source"] == wire_grader(tmp_path)["source"]
    assert not (tmp_path / "ran").exists()


def test_a_file_that_cannot_be_read_is_refused_with_advice_that_works(tenant):
    assert read(tenant, "def grade(")["error"]["message"].startswith("grader.py, line 1: syntax error")
    for source in [f"{REWARD}reward_funcs = [each for each in [brief]]\n", "brief = None\n"]:
        assert read(tenant, source)["error"]["message"].endswith("as in reward_funcs = [first, second].")
    assert read(tenant, f"{REWARD}reward_funcs = [brief]\n")["functions"] == ["brief"]


@pytest.mark.long
def test_a_file_that_would_take_minutes_to_read_is_refused(tenant):
    helper = "def fill():\n" + "".join(f" t{number}[0] = 1\n" for number in range(8000))
    refusal = read(tenant, REWARD + helper + "fill()\n" * 18_000)["error"]
    assert (refusal["param"], "takes too long to read" in refusal["message"]) == ("source", True)
