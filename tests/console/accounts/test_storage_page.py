"""The console's Storage page, and the operator's setting of a quota, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks, tiny
from tests.support.browser import MARKUP, Console
from tests.support.furnished import SHORT, upload_bundle
from tests.support.server import ADMIN_KEY, eventually

pytestmark = pytest.mark.services


def test_a_tenant_at_its_quota_is_told_so_and_deletes_what_it_stores(browser, server, tenant, tiny_entry, tmp_path):
    form = {"data": {"purpose": "fine-tune"}, "files": {"file": (MARKUP, bytes(300_000))}}
    large = tenant.http.post("/v1/files", **form).raise_for_status().json()["id"]
    tenant.sdk.adapters.upload(tasks.MODEL, tiny.save_adapter(tiny_entry, tmp_path))
    tenant.sdk.graders.save("short", SHORT)
    upload_bundle(tenant.http).raise_for_status()
    tenant.sdk.traffic.configure(enabled=True)
    eventually(lambda: tenant.sdk.chat(tasks.MODEL, "hi", max_tokens=1) and tenant.sdk.traffic.list())
    job = tenant.http.post("/v1/fine_tuning/jobs", json=tasks.job_body(large)).raise_for_status().json()["id"]
    eventually(lambda: tenant.sdk.jobs.get(job).finished)  # its file has no rows

    with browser.new_context() as own, browser.new_context() as operators:
        operator = Console(operators, server.url)
        operator.sign_in(ADMIN_KEY)
        operator.open("tenants", "Tenants")
        operator.click("Limits", within=operator.page.get_by_role("row").filter(has_text=tenant.id))
        operator.fill({"Storage quota in GB": "0.0002"})
        operator.click("Save")
        operator.shows("200 kB")

        console = Console(own, server.url)
        console.sign_in(tenant.key)
        console.open("storage", "Storage")
        console.shows("quota of 200 kB is used up", "300 kB", MARKUP)
        console.fits()
        for kind in ("files", "jobs", "models", "graders", "bundles"):
            console.fill({"Kind": kind})
            console.shows(tenant.sdk.storage.largest(kind)[0].id)
            console.click("Delete")
            console.shows("You store none of these.")
            expect(console.page.locator("main .notice.bad")).to_have_count(0)
        console.click("Delete traffic")
        console.shows("0 of 10,000")
        expect(console.page.get_by_role("button", name="Delete traffic")).to_have_count(0)
    assert tenant.sdk.storage.get().used_bytes == 0
    assert console.faults == operator.faults == []


@pytest.mark.long
def test_storage_stays_current_and_warns_of_a_key_that_needs_a_model(console, tenant, tiny_entry, tmp_path):
    console.sign_in(tenant.key)
    console.open("storage?kind=models", "Storage")
    console.shows("You store none of these.")
    model = tenant.sdk.adapters.upload(tasks.MODEL, tiny.save_adapter(tiny_entry, tmp_path)).model
    tenant.sdk.keys.create("Corner Shop", scope="inference", models=[model])
    console.shows(model)
    console.agrees = False
    with console.page.expect_event("dialog"):
        console.click("Delete")
    assert "Corner Shop" in console.questions.pop()

    console.page.route("**/v1/storage/largest*", lambda route: route.abort())
    console.fill({"Kind": "files"})
    expect(console.page.locator("#outage")).to_contain_text("did not answer")
    expect(console.page.locator("main")).not_to_contain_text(model)
    assert len(tenant.sdk.adapters.list()) == 1


@pytest.mark.long
def test_each_deletion_says_what_relies_on_the_object(console, tenant):
    job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=1, suffix="letters"))
    deployment = tenant.sdk.deployments.create(job.fine_tuned_model)
    tenant.sdk.keys.create("Corner Shop", scope="inference", models=[deployment.model])
    tenant.sdk.keys.create("Bakery", scope="inference", models=[job.fine_tuned_model])
    console.sign_in(tenant.key)
    for kind, button, warning in [
        ("deployments", "Delete", "“Corner Shop”"),
        ("files", "Delete", "A job cannot be forked or started again without its file."),
        ("jobs", "Delete with models", "“Bakery”"),
    ]:
        console.open(f"storage?kind={kind}", "Storage")
        expect(console.field("Kind")).to_have_value(kind)
        console.click(button)
        console.shows("You store none of these.")
        assert warning in console.questions.pop()
    assert tenant.sdk.adapters.list() == []
