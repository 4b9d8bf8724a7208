"""Reading a job's rollouts on the review screen, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import desk, tiny
from tests.support.alarm_cases import pair
from tests.support.browser import MARKUP
from tests.support.played import PlayedJob, sample
from tunery.schemas.graders import Length

pytestmark = pytest.mark.services


def test_back_returns_from_a_group_to_the_same_place_in_the_ranking(staged, stage):
    page = staged.page
    cards = page.locator(".card")
    job = PlayedJob(stage, staged.client)
    job.report(1, [pair(place, {"score": place + 1}) for place in range(30)])
    staged.open(f"jobs/{job.id}/review", job.id)
    staged.fill({"Show": "highest"})
    expect(cards.first).to_contain_text("29a")
    staged.click("Show more")
    expect(cards).to_have_count(48)
    link = cards.nth(27).get_by_role("button", name="Step 1, line 3")
    link.scroll_into_view_if_needed()
    place = link.bounding_box()
    for reloads in (False, True):
        link.click()
        staged.shows("This is one group")
        expect(cards.locator(".answer")).to_have_text(["2a", "2b"])
        if reloads:
            page.reload()
            staged.shows("This is one group")
        page.go_back()
        expect(link).to_be_focused()
        expect(staged.field("Show")).to_have_value("highest")
        assert link.bounding_box()["y"] == pytest.approx(place["y"], abs=2)
    page.reload()
    expect(link).to_be_in_viewport()


@pytest.mark.long
def test_a_new_grader_is_named_in_rankings_curves_and_checkpoints_and_small_scores_are_legible(staged, stage, tmp_path):
    page = staged.page
    job = PlayedJob(stage, staged.client, task="sums")
    job.report(1, [pair(1, {"score": 0.0004})], [sample("v", 0.0003)])
    job.pause_at(1)
    job.resume(Length(type="length", name="brief", max_words=4))
    job.report(2, [pair(2, {"score": 0.0012})])
    staged.open(f"jobs/{job.id}", job.id)
    staged.shows("0.0003", "at step 1, by an earlier grader", "Version 1", "Grader of sums")
    curve = page.get_by_role("img", name="Scores by step; grader version 2 from step 2")
    expect(curve.locator("text[text-anchor=end]:not(.change)")).to_have_text(["0", "0.0002", "0.0004", "0.0006"])
    page.screenshot(path=tmp_path / "progress.png", full_page=True)
    staged.open(f"jobs/{job.id}/review?task=sums&sort=highest", job.id)
    staged.shows("Different graders gave these scores")
    expect(page.locator(".card").nth(0)).to_contain_text("0.0012Scored by grader version 2, brief")
    expect(page.locator(".card").nth(1)).to_contain_text("0.0004Scored by grader version 1")
    page.screenshot(path=tmp_path / "ranking.png", full_page=True)
    staged.fits()
    staged.fill({"Scored by": "1"})
    page.reload()
    expect(page.locator(".card .answer")).to_have_text(["1a", "1b"])
    staged.fill({"Scored by": "", "Task": "other"})
    staged.shows("other task")
    expect(page.locator(".card .note, line.change")).to_have_count(0)


@pytest.mark.long
def test_an_empty_listing_is_asked_for_again_only_when_the_job_has_news(staged, stage):
    job = PlayedJob(stage, staged.client)
    job.report(1, [pair(1)])
    staged.open(f"jobs/{job.id}/review?only=errors", job.id)
    staged.shows("No stored rollout matches")
    urls = []
    staged.page.on("request", lambda sent: urls.append(sent.url))
    for _ in range(2):
        staged.page.wait_for_event("request", lambda sent: "/events" in sent.url)
    assert not [url for url in urls if "/rollouts" in url]
    job.report(2, [pair(2, {"error": "unreadable"})])
    staged.shows("2a")


@pytest.mark.long
def test_very_long_answers_stay_in_their_cards_until_they_are_opened(staged, stage, tmp_path):
    page = staged.page
    job = PlayedJob(stage, staged.client)
    essay = sample(f"{MARKUP}\n" + "A long line of an essay.\n" * 4000 + "The end.", 1, reasoning="Hmm. " * 5000)
    call = {"function": {"name": "add", "arguments": "9" * 50_000}}
    job.report(1, [[essay, sample("x" * 100_000, 0.5), sample("", 0, tool_calls=[call])]])
    staged.open(f"jobs/{job.id}/review", job.id)
    expect(page.locator(".card")).to_have_count(3)
    card = page.locator(".card").first
    assert max(each.bounding_box()["height"] for each in page.locator(".card").all()) < 700
    text = card.locator(".passage")
    text.evaluate("node => node.scrollTop = 5000")
    staged.click("Good", card)
    staged.shows("1 mark for audits")
    assert text.evaluate("node => node.scrollTop") == 5000
    staged.fits()
    page.screenshot(path=tmp_path / "long.png")
    staged.click("Read in full", card)
    assert text.evaluate("node => node.scrollHeight - node.clientHeight") == 0
    expect(text).to_contain_text("The end.")
    staged.fits()


@pytest.mark.long
def test_a_real_jobs_episodes_show_their_calls_and_results_and_can_be_marked(console, server, tenant, tmp_path):
    changes = {"id": "test/browsed-agent", "chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update=changes)
    server.add_untried(entry)
    prompt = desk.ITEM["messages"]
    options = {"tools": tenant.sdk.environments.play(desk.python(), [desk.ITEM]).tools}
    called = [*prompt, {"role": "assistant", "content": "", "tool_calls": [{"function": desk.add(2)}]}]
    lessons = [(prompt, options, desk.written(2)), ([*called, {"role": "tool", "content": "3"}], options, "done")]
    start = tenant.sdk.adapters.upload(entry.id, tiny.teach_adapter(entry, tmp_path / "start", lessons, 0.015))
    settings = {"max_steps": 1, "batch_size": 1, "group_size": 4, "max_completion_tokens": 80, "seed": 1}
    job = tenant.sdk.jobs.create(model=start.model, data=[desk.ITEM], environment=desk.python(max_turns=3), **settings)
    tenant.sdk.jobs.wait(job, timeout=400)
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}/review", job.id)
    card = console.page.locator(".card").first
    expect(card.locator(".turn")).to_have_text(['assistantadd({"n": 2})', "tool3", "assistantdone"])
    expect(card).to_contain_text("environment's reward1.00")
    console.click("Good", card)
    console.shows("1 mark for audits")
    assert tenant.sdk.jobs.marks(job)[0].calls == [desk.add(2)]
    console.fits()
    console.page.screenshot(path=tmp_path / "episode.png")
