"""The console with a read key and with a train key."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP
from tests.support.charges import charge_on
from tests.support.furnished import furnish

pytestmark = pytest.mark.services


def offered_pages(console):
    return console.page.locator("#bar nav a").evaluate_all("links => links.map(link => link.hash.slice(2))")


def test_the_bar_names_the_key_and_leaves_out_the_pages_that_it_cannot_use(console, tenant):
    console.sign_in(tenant.key)
    every_page = set(offered_pages(console))
    for scope, hidden in [("train", {"keys"}), ("read", {"keys", "playground"})]:
        console.click("Sign out")
        expect(console.field("API key")).to_be_visible()
        console.sign_in(tenant.sdk.keys.create(MARKUP, scope=scope).api_key)
        expect(console.page.locator(".account")).to_contain_text(f"{scope} key: {MARKUP}")
        assert every_page - set(offered_pages(console)) == hidden
        console.open("keys", "Your key cannot use this page")
        console.shows(f"needs a full key, and you signed in with a {scope} key")
        console.fits()
    console.open("jobs/new", "Your key cannot use this page")


def test_jobs_and_aliases_say_who_and_tell_namesakes_apart(console, server, tenant):
    keys = [tenant.sdk.keys.create("Ana") for _ in range(2)]
    first, second = (server.clients(tenant.id, key.api_key, key.id) for key in keys)
    first_name, second_name = (f"Key “Ana” (…{key.ends_with})" for key in keys)
    job = tasks.start(first)
    first.sdk.jobs.cancel(job)
    first.sdk.aliases.set("live", tasks.MODEL)
    first.sdk.aliases.set("live", "test/long")
    second.sdk.aliases.rollback("live")

    console.sign_in(tenant.sdk.keys.create("reader", scope="read").api_key)
    console.shows("Started by", first_name)
    console.page.locator(f'a[href="#/jobs/{job.id}"]').first.click()
    expect(console.page.locator("dl div").filter(has_text="Started by")).to_contain_text(first_name)
    console.open("aliases", "Aliases")
    console.shows(f"{second_name}, by a rollback")
    console.click("History")
    history = console.page.locator("section").filter(has_text="History of live").locator('[data-label="Changed by"]')
    expect(history).to_have_text([f"{second_name}, by a rollback", first_name, first_name])
    console.fits()


def test_a_train_key_sees_its_own_cap_beside_the_accounts(console, server, tenant):
    key = tenant.sdk.keys.create("Ana", scope="train", monthly_cap_micros=2_000_000)
    charge_on(server, tenant.id, 3, key.id)
    charge_on(server, tenant.id, 4, tenant.key_id)
    console.sign_in(key.api_key)
    console.open("usage", "Usage")
    figures = console.page.locator("dl div")
    expect(figures.filter(has_text="Your key's cap")).to_contain_text("$2.00")
    expect(figures.filter(has_text="Your key has spent")).to_contain_text("$3.00")
    expect(figures.filter(has_text="The account's cap")).to_contain_text("None")
    console.shows("Your key has reached its monthly cap")
    console.fits()


class Walk:
    """Follows every link of the console, presses every button, and notes each request that is refused with 403."""

    def __init__(self, console):
        self.console = console
        self.page = console.page
        self.refused = []
        self.forms = {}  # the buttons that submit a form, by the page's path
        self.page.on("response", lambda reply: reply.status == 403 and self.refused.append(reply.request))

    def visit(self, path):
        self.console.open("nowhere", "No such page")
        self.page.goto(f"{self.console.url}/console#/{path}")
        expect(self.page.locator("main:not([aria-busy]) h1")).not_to_have_text("No such page")

    def find_pages(self):
        """Return the pages that links lead to. None of them may fail, or be out of the key's scope."""
        paths = []
        waiting = offered_pages(self.console)
        while waiting:
            path = waiting.pop(0).partition("?")[0]
            if path in paths:
                continue
            paths.append(path)
            self.visit(path)
            expect(self.page.locator("h1")).not_to_have_text(re.compile("could not be shown|cannot use"))
            self.forms[path] = self.page.locator("main form button:visible").all_inner_texts()
            waiting += self.page.locator('main a[href^="#/"]').evaluate_all("all => all.map(a => a.hash.slice(2))")
        return paths

    def press_buttons(self, path):
        self.visit(path)
        for name in dict.fromkeys(self.page.locator("main button:visible:enabled").all_text_contents()):
            button = self.page.locator("main button:visible:enabled").filter(has_text=name).first
            button.evaluate_all("found => found[0]?.click()")
            self.page.wait_for_timeout(300)  # for the request, if the button sends one
            if not self.page.url.partition("?")[0].endswith(path):
                self.visit(path)


@pytest.mark.long
def test_no_page_fails_and_nothing_that_is_offered_is_refused(console, server, tenant, outside):
    job = tenant.sdk.jobs.wait(tasks.start(tenant, validation=tasks.rows(2), max_steps=2), timeout=180)
    paused = tasks.start(tenant, max_steps=4, review_every=1)
    assert tenant.sdk.jobs.wait(paused, timeout=180).status == "paused"
    ids = furnish(tenant, job, outside.url)
    walk = Walk(console)
    for scope in ("read", "train"):
        console.page.context.clear_cookies()
        console.sign_in(tenant.sdk.keys.create(scope, scope=scope).api_key)
        walk.forms.clear()
        paths = walk.find_pages()
        assert {"jobs", f"jobs/{job.id}/review", f"evaluations/{ids['evaluation_id']}"} <= set(paths)
        without_forms = paths if scope == "read" else ["aliases", "deployments", "usage"]
        assert {path: walk.forms[path] for path in without_forms if walk.forms[path]} == {}
        for path in reversed(paths):  # a list's buttons can delete what the later pages show
            walk.press_buttons(path)
        assert walk.refused == []
    tenant.sdk.deployments.delete(ids["deployment_id"])
