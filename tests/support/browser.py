"""Drives the console in real Chromium."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

# Tests use this as a user's text. If the console treated it as markup, it would create an element and run a script.
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE = 1000 * int(os.environ.get("BROWSER_WAIT_SECONDS", "120"))  # how long each step of a test may take


@contextmanager
def chromium():
    path = subprocess.check_output([Path(__file__).parents[2] / "infra/chromium"], text=True).strip()
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


class Console:
    """One browser tab. `faults` collects script errors, breaches of the security policy and requests to other hosts."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.url = url
        self.faults = []
        self.questions = []  # what each dialog said
        self.agrees = True  # how dialogs are answered
        self.page.set_default_timeout(PATIENCE)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", lambda log: "Failed to load resource" in log.text or self.faults.append(log.text))
        self.page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(url) or self.faults.append(sent))
        self.page.on("dialog", self._answer)

    def _answer(self, dialog):
        self.questions.append(dialog.message)
        dialog.accept() if self.agrees else dialog.dismiss()

    def sign_in(self, key):
        self.page.goto(f"{self.url}/console")
        self.fill({"API key": key})
        self.click("Sign in")
        expect(self.page.get_by_role("button", name="Sign out")).to_be_visible()

    def open(self, path, title):
        self.page.goto(f"{self.url}/console#/{path}")
        expect(self.page.locator("main:not([aria-busy]) h1")).to_have_text(title)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def fill(self, values):
        for label, value in values.items():
            field = self.field(label)
            (field.select_option if field.evaluate("node => node.tagName") == "SELECT" else field.fill)(value)

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).first.click()

    def shows(self, *texts):
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text, use_inner_text=True)

    def problem(self, label):
        """Return the error that stands under the field with this label."""
        return self.page.locator(".problem").filter(has_text=re.compile(f"^{re.escape(label)}: "))

    def fits(self):
        """Assert that nothing overflows on a phone, that each control has a name, and that MARKUP stayed text."""
        self.page.set_viewport_size({"width": 360, "height": 740})
        assert self.page.evaluate("document.documentElement.scrollWidth") <= 360, self.page.url
        nameless = "all => all.filter(each => !each.ariaLabel && !each.labels.length && !each.textContent).length"
        assert self.page.eval_on_selector_all("input, select, textarea, button", nameless) == 0
        assert self.page.locator("main img").count() == 0
        self.page.set_viewport_size({"width": 1280, "height": 900})
