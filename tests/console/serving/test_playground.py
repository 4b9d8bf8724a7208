"""The Playground's figures belong to the model that they stand under. In real Chromium."""

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from tests.support.server import eventually
from tests.support.tasks import MODEL
from tunery import Tunery
from tunery.cli.main import app

pytestmark = pytest.mark.services

LONG = "test/long"
LONG_PROMPT = "row 3"  # the tiny model's greedy answer to this runs past 700 tokens
TOKENS = "Longest answer, in tokens"


def column(console, label):
    return console.page.locator(".columns > .panel").filter(has=console.field(label))


def test_a_long_answer_is_shown_whole_and_the_prompt_outlives_a_reload(console, tenant):
    console.sign_in(tenant.key)
    console.open("playground", "Playground")
    console.fill({"Base model": LONG, "Prompt": LONG_PROMPT, TOKENS: "9000"})
    console.click("Send")
    expect(console.problem("Prompt")).to_contain_text(f"lower “{TOKENS}”")
    console.fill({TOKENS: "700"})
    console.click("Send")
    console.shows("700, cut off")
    answer = tenant.sdk.chat(LONG, LONG_PROMPT, max_tokens=700, temperature=0).text
    assert console.page.locator(".output .passage").text_content() == answer and len(answer) > 600
    console.fits()
    console.page.reload()
    expect(console.field("Prompt")).to_have_value(LONG_PROMPT)
    expect(console.field("Base model")).to_have_value(LONG)
    console.open("aliases", "Aliases")
    console.open("playground", "Playground")
    expect(console.field("Base model")).to_have_value(LONG)


@pytest.mark.long
def test_choosing_another_model_in_mid_stream_leaves_nothing_of_the_old_one(console, tenant):
    console.sign_in(tenant.key)
    console.open("playground", "Playground")
    console.fill({"Base model": "", "Merged deployment": LONG, "Prompt": LONG_PROMPT, TOKENS: "8000"})
    merged = column(console, "Merged deployment")
    expect(merged.locator(".field > span")).to_have_text("Base model")
    console.click("Send")
    expect(merged.locator(".passage")).not_to_be_empty()
    console.fill({"Merged deployment": MODEL})
    expect(console.page.locator("button[aria-busy]")).to_have_count(0)
    expect(merged.locator(".output")).to_have_text("Its answer appears here.")


@pytest.mark.long
def test_a_deployment_is_timed_only_when_it_answers_and_reads_stopped_at_a_cap(console, server, tenant, adapter):
    page, merged = console.page, column(console, "Merged deployment")
    console.sign_in(tenant.key)
    maker = tenant.http.post("/v1/keys", json={"name": "maker", "scope": "full"}).json()
    deployment = Tunery(base_url=server.url, api_key=maker["api_key"]).deployments.create(adapter)

    def cap(micros):
        tenant.http.patch(f"/v1/keys/{maker['id']}", json={"monthly_cap_micros": micros}).raise_for_status()

    def ask(title, figures):
        console.open("playground", "Playground")
        console.fill({"Prompt": "row 1", TOKENS: "6"})
        console.click("Send")
        expect(merged).to_contain_text("Answered by")
        expect(page.locator("button[aria-busy]")).to_have_count(0)
        expect(merged.locator(".field > span")).to_have_text(title)
        expect(merged.get_by_text("First token")).to_have_count(figures)
        console.fits()

    cap(0)  # which keeps the deployment from becoming ready, however fast its merge is
    ask("Adapter, in place of the deployment", figures=0)
    cap(None)
    console.open("deployments", "Deployments")
    expect(page.locator("td .badge")).to_have_text("ready")
    ask("Merged deployment", figures=1)
    cap(0)
    console.open("deployments", "Deployments")
    expect(page.locator("td .badge")).to_have_text("stopped")
    console.shows("The key that made this deployment has reached its monthly cap", "Raise it under Keys")
    console.fits()
    account = {"TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key}
    assert " stopped " in CliRunner().invoke(app, ["deployments", "list"], env=account).output
    ask("Adapter, in place of the deployment", figures=0)

    console.open("deployments", "Deployments")
    console.click("Scale")
    tenant.sdk.deployments.scale(deployment, max_replicas=2)
    console.field("Fewest replicas").first.fill("0")
    console.click("Save")
    console.shows("0 to 2", "0\u00a0running")
    # A replica that is still draining would be taken back when the cap is lifted.
    pool = next(pool for pool in server.operator.pools.list() if pool.deployment_id == deployment.id)
    eventually(lambda: not server.pool(pool.id).replicas, what="the replica's end")
    cap(None)
    expect(page.locator("td .badge")).to_have_text("idle")
    ask("Merged deployment", figures=1)
    expect(merged).to_contain_text("its times include starting one")

    console.open("deployments", "Deployments")
    console.click("Scale")
    tenant.sdk.deployments.delete(deployment)
    expect(page.get_by_role("button", name="Save")).to_have_count(0)
