"""The form for a new deployment, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.tasks import MODEL

pytestmark = pytest.mark.long


def test_a_reload_keeps_an_adapter_that_was_chosen_after_a_link_chose_another(console, tenant, adapter, adapter_folder):
    latest = tenant.sdk.adapters.upload(MODEL, adapter_folder).model
    console.sign_in(tenant.key)
    console.open("models", "Models")
    console.page.get_by_role("link", name="Deploy", exact=True).last.click()
    expect(console.field("Adapter")).to_have_value(adapter)
    console.page.reload()
    expect(console.field("Adapter")).to_have_value(adapter)
    console.fill({"Adapter": latest, "Fewest replicas": "2"})
    console.page.reload()
    expect(console.field("Adapter")).to_have_value(latest)
    console.click("Deploy")
    expect(console.problem("Most replicas")).to_contain_text("at least “Fewest replicas”")
