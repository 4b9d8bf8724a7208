"""The Models page imports an adapter. In real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.tasks import MODEL

pytestmark = pytest.mark.services

FILES = {"Configuration file": "adapter_config.json", "Weights file": "adapter_model.safetensors"}


def test_an_import_shows_each_refusal_at_its_field_and_is_stored_once(console, tenant, adapter_folder):
    console.sign_in(tenant.key)
    console.open("models", "Models")
    console.fill({"Base model": MODEL})
    for label in FILES:
        console.field(label).set_input_files({"name": "notes.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"})
    for label, name in FILES.items():
        console.click("Import")
        expect(console.problem(label)).to_contain_text(name)
        console.field(label).set_input_files(adapter_folder / name)
    thinking = "It was trained to reason before it answers"
    console.field(thinking).check()
    console.click("Import")
    expect(console.problem(thinking)).to_contain_text("no way to turn it on")
    console.field(thinking).uncheck()
    # Playwright cannot forward a form with files, so the reply is lost inside the page.
    console.page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (url, options) => {
            const reply = await real(url, options);
            if (options?.method !== "POST") return reply;
            window.fetch = real;
            throw new TypeError("lost");
        };
    }""")
    console.click("Import")
    console.shows("may or may not have been done")
    console.click("Import")
    console.shows("Imported as", "converted to a plain LoRA", "An import")
    (imported,) = tenant.sdk.adapters.list()
    console.shows(imported.model)
    console.fits()
