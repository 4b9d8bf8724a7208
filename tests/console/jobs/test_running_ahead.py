"""A job that samples ahead of its learner, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks

pytestmark = pytest.mark.long


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_a_job_shows_its_waits_and_any_staleness_and_starts_again_with_the_same_setting(console, tenant, max_staleness):
    job = tasks.start(tenant, max_steps=4, max_staleness=max_staleness)
    tenant.sdk.jobs.wait(job)
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}", job.id)
    panels = console.page.locator(".panel")
    expect(panels.filter(has_text="Seconds spent waiting")).to_contain_text("Learner")
    expect(panels.filter(has_text="Staleness of answers").filter(has_text="Most")).to_have_count(min(1, max_staleness))
    console.fits()
    console.page.get_by_role("link", name="Edit and start again").click()
    expect(console.page.get_by_label("Steps to run ahead")).to_have_value(str(max_staleness or ""))
