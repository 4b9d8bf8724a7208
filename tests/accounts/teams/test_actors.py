"""Who started each job, and who changed each alias."""

import pytest
from typer.testing import CliRunner

from tests.continuous.test_schedules import StagedSchedule
from tests.evaluations.test_promotions import Contest
from tests.support import tasks
from tests.support.server import ADMIN_KEY
from tests.support.team import actor, teammate
from tunery.cli.main import app
from tunery.schemas.actors import Actor
from tunery.serving.aliases.tables import AliasRow
from tunery.trainer_jobs.jobs.tables import JobRow

pytestmark = pytest.mark.long_on("postgres")

JOBS = "/v1/fine_tuning/jobs"


def changers(client):
    return [version["changed_by"] for version in client.get("/v1/aliases/live/history").json()["data"]]


def test_jobs_forks_and_trainers_name_their_keys_and_namesakes_differ(stage):
    owner = stage.tenant()
    first, second, reader = teammate(stage, owner), teammate(stage, owner), teammate(stage, owner, "read")
    stage.change(JobRow, stage.submit(owner), created_by=None)
    second.post(f"{JOBS}/{stage.submit(first)}/fork").raise_for_status()
    trainer = first.post("/v1/trainers", json={"name": "t", "model": tasks.MODEL}).json()
    owner.delete(f"/v1/keys/{first.key['id']}").raise_for_status()
    starters = [job["created_by"] for job in reader.get(JOBS).json()["data"]]
    assert starters == [actor(first), actor(second), actor(first), None]
    assert trainer["created_by"] == actor(first)
    assert str(Actor(**starters[0])) != str(Actor(**starters[1]))


@pytest.mark.services
def test_an_aliass_history_names_who_set_promoted_and_rolled_back(stage):
    contest = Contest(stage)
    ana, ben = (teammate(stage, contest.client, "full", name) for name in ("ana", "ben"))
    stage.change(AliasRow, contest.get("aliases/live")["id"], changed_by=None)
    contest.client = ana
    contest.start()
    contest.finish()
    ben.post("/v1/aliases/live/rollback").raise_for_status()
    contest.point(tasks.MODEL)
    reader = teammate(stage, ana, "read")
    assert changers(reader) == [actor(ana), actor(ben, "rollback"), actor(ana, "promotion"), None]


@pytest.mark.services
def test_a_cycle_acts_in_the_name_of_the_key_that_set_its_schedule(stage):
    schedule = StagedSchedule(stage)
    ana = teammate(stage, schedule.client, "full")
    ana.put("/v1/aliases/live/schedule", json=schedule.get("aliases/live/schedule")["settings"]).raise_for_status()
    schedule.traffic(150)
    schedule.play(score=1)
    assert ana.get(f"{JOBS}/{schedule.cycle['job_id']}").json()["created_by"] == actor(ana, "schedule")
    assert changers(ana)[0] == actor(ana, "schedule")


@pytest.mark.services
def test_the_cli_shows_a_teammate_and_the_operator(server, tenant):
    key = tenant.sdk.keys.create("ana", scope="train")
    job = tasks.start(server.clients(tenant.id, key.api_key, key.id))
    variables = {"TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key, "TUNERY_ADMIN_KEY": ADMIN_KEY}

    def run(*words):
        return CliRunner().invoke(app, words, env=variables, catch_exceptions=False).output

    assert job.created_by.key_id == key.id
    assert all(f"the key “ana” (…{key.ends_with})" in run("jobs", *words) for words in (["list"], ["get", job.id]))
    operator = server.client(ADMIN_KEY)
    operator.headers["Tunery-Tenant"] = tenant.id
    operator.put("/v1/aliases/live", json={"model": tasks.MODEL}).raise_for_status()
    assert operator.post(f"{JOBS}/{job.id}/fork").json()["created_by"]["key_id"] == "operator"
    assert all("the operator" in run("aliases", *words) for words in (["list"], ["history", "live"]))
