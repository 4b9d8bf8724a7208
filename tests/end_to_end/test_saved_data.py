"""What an earlier version stored opens whole."""

import json
import tarfile

import pytest

from tests.support import saving
from tests.support.server import Server

pytestmark = pytest.mark.services


def holds(now, then):
    """A later version may add fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def parsed(text):
    return [json.loads(line) for line in text.split("\n") if line]


def check_what_keys_spent(tenant, keys):
    """Remove each key's `spent_micros`, which starts again each month, and check it against the usage of all time."""
    for key in keys:
        if (spent := key.pop("spent_micros", None)) is not None:
            assert tenant.sdk.usage.get(key_id=key["id"]).total_micros == spent


@pytest.mark.long_on(saving.SAVED / "0011.tar.xz")
@pytest.mark.long_on(saving.SAVED / "0017.tar.xz")
@pytest.mark.long_on(saving.SAVED / "0019.tar.xz")
@pytest.mark.parametrize("archive", sorted(saving.SAVED.iterdir()), ids=lambda path: path.name)
def test_a_saved_folder_gives_the_same_replies_and_answers_and_its_paused_job_goes_on(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    with Server(tmp_path, **saving.SETTINGS) as server:
        tenant = server.clients(*expected["tenant"])
        replies = {path: parsed(text) for path, text in expected["replies"].items()}
        check_what_keys_spent(tenant, replies["/v1/keys"][0]["data"])
        for path, then in replies.items():
            assert holds(parsed(tenant.http.get(path).text), then), path
        tenant.sdk.jobs.resume(expected["paused"])
        for model, then in expected["answers"].items():
            assert saving.answer(tenant, model) == pytest.approx(then, abs=1e-3), model
        assert tenant.sdk.jobs.wait(expected["paused"]).status == "succeeded"
        if then := expected.get("tinker"):
            assert saving.tinker_step(server, tenant, then["path"])["loss"] == pytest.approx(then["loss"], abs=1e-3)
