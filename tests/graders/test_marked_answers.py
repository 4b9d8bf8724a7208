"""An audit's grader sees a marked rollout as the job's grader saw it."""

import json

import pytest

from tests.support import desk, tasks
from tunery.datasets.rows import Row
from tunery.environments.backends import open_environment
from tunery.environments.policies import follow_script
from tunery.graders.audit.run import audit
from tunery.graders.types import Answer
from tunery.grading.tables import MarkRow
from tunery.schemas.audits import AuditRequest
from tunery.trainer_jobs.review import marks


@pytest.mark.long_on("postgres")
def test_a_rollout_that_was_cut_off_keeps_its_score_of_nothing(stage, host):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    details = {"finish_reason": "length", "reasoning": "hm", "token_ids": [5, 6]}
    samples = [{"answer": "yes", "score": 0, **details}, {"answer": "yes", "score": 1, "token_ids": [5]}]
    item = json.dumps(tasks.rows(1)[0])
    group = {"step": 1, "split": "training", "place": 0, "line": 1, "item": item, "samples": samples}
    stage.workload(job).post("rollouts", json={"groups": [group]}).raise_for_status()
    path = f"/v1/fine_tuning/jobs/{job}"
    for rollout in client.get(f"{path}/rollouts").json()["data"]:
        mark = client.put(f"{path}/marks/{rollout['id']}", json={"label": "good" if rollout["score"] else "bad"})
        assert mark.json()["finish_reason"] == rollout["finish_reason"]
    request = AuditRequest(grader={"type": "length", "max_words": 1}, file="file", job=job)
    with stage.platform.db.read() as session:
        request.examples = marks.examples_for(session, stage.job(job).tenant_id, request)
        # The previous release reads this column during an upgrade, and refuses any other field in it.
        assert session.get(MarkRow, rollout["id"]).example.keys() == {"answer", "calls", "label", "item"}
    (bad,) = [example for example in request.examples if example.label == "bad"]
    assert bad.model_dump(include=set(details)) == details
    assert "disagreement" not in [finding.kind for finding in audit(request, [Row(1, item)], host).findings]


@pytest.mark.services
@pytest.mark.parametrize("ending", [[], [{"role": "assistant", "content": "kk"}]], ids=["at a limit", "cut off"])
def test_a_recorded_episode_is_played_again_turn_for_turn(host, ending):
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": '{"n": 2}'}}
    turns = [
        {"role": "assistant", "content": "Let me add.", "reasoning": "1 + 2", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00000", "content": "3"},
        *ending,
    ]
    request = AuditRequest(environment=desk.python(), file="file")
    with open_environment(request.environment, host, [request.grader]) as environment:
        played = follow_script(environment, desk.ITEM, [], Answer("", "length", token_ids=[7], turns=turns))
    assert (played.turns, played.finish_reason, played.token_ids) == (turns, "length", [7])
