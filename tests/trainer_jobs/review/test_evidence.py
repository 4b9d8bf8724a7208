"""The filter that each alarm gives for its rollouts, and the API's filters, with the test playing the runner."""

import csv
import io

import pytest

from tests.support.alarm_cases import CASES
from tests.support.played import PlayedJob, sample
from tunery.schemas.rollouts import ScoreChange
from tunery.trainer_jobs.review import rescoring, selection
from tunery.trainer_jobs.review.alarm_rules import RULES
from tunery.trainer_jobs.review.tables import RolloutRow

pytestmark = pytest.mark.long_on("postgres")


def test_every_kind_of_alarm_has_a_case_for_the_api_and_the_browser():
    assert {case.alarm for case in CASES.values()} == set(RULES)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_an_alarms_filter_gives_its_evidence_whichever_release_stored_it(stage, name):
    case = CASES[name]
    job = PlayedJob(stage, stage.tenant())
    case.play(job)
    (alarm,) = [event["data"] for event in job.alarms()]
    assert (alarm["alarm"], alarm["step"]) == (case.alarm, case.step)
    answers = [rollout["answer"] for rollout in job.get("rollouts", limit=100, **alarm["rollouts"])]
    assert sorted(answers) == sorted(case.evidence)
    assert {example["answer"] for example in alarm["examples"]} <= set(answers)
    job.store_alarms_as_earlier_releases_did()
    assert [event["data"] for event in job.alarms()] == [alarm]


@pytest.mark.services
def test_filters_on_a_samples_content_page_and_export_even_with_a_nul(stage):
    job = PlayedJob(stage, stage.tenant())
    for step in (1, 2, 3):
        job.report(step, [[sample(f"{step}\0", 0, step, error="no"), sample("fine", 1, 9)]])
    which = {"only": "errors", "sort": "longest", "first_step": 2}
    (first,) = job.get("rollouts", limit=1, **which)
    assert [each["step"] for each in [first, *job.get("rollouts", after=first["id"], **which)]] == [3, 2]
    assert [each["step"] for each in job.get("rollouts", only="errors", last_step=2)] == [2, 1]
    assert job.get("rollouts", grader_version=2) == []
    assert job.client.get(f"{job.path}/rollouts", params={"only": "cut_off", "after": first["id"]}).status_code == 404
    exported = job.client.get(f"{job.path}/rollouts/export", params={**which, "format": "csv"}).content.decode(
        "utf-8-sig"
    )
    assert [row["step"] for row in csv.DictReader(io.StringIO(exported))] == ["3", "2"]


@pytest.mark.services
def test_a_page_of_a_filter_reads_only_the_samples_that_it_needs(stage, monkeypatch):
    job = PlayedJob(stage, stage.tenant())
    failed = [sample("failed", error="no")] * 5
    job.report(1, [failed, [sample('"error": "only in the text"')] * 30])
    tested = []
    monkeypatch.setitem(selection._TESTS, "errors", lambda stored: tested.append(stored) or stored["error"])
    assert [each["answer"] for each in job.get("rollouts", only="errors", limit=2)] == ["failed"] * 2
    assert len(tested) == 3


def test_a_rescoring_shows_an_error_though_the_same_answer_scores_on_another_row(stage):
    job = PlayedJob(stage, stage.tenant())
    job.report(1, [[sample("same")]])
    (rollout,) = job.get("rollouts")
    failed = ScoreChange(rollout=rollout, score=0, parts={}, error="no such field")
    scored = ScoreChange(rollout=rollout, score=1, parts={}, error=None)
    assert rescoring._largest([failed, scored]) == rescoring._largest([scored, failed]) == [failed]


def test_rollouts_from_before_evaluation_errors_were_stored_may_all_have_had_one(stage):
    job = PlayedJob(stage, stage.tenant())
    job.report(0, validation=[sample("old"), sample("new")])
    old, _ = job.get("rollouts", split="validation", order="asc")
    stage.change(RolloutRow, old["id"], sample=sample("old"))
    assert [each["answer"] for each in job.get("rollouts", split="validation", only="evaluation_errors")] == ["old"]
