import pytest

from tests.support.browser import Console, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def console(browser, server):
    with browser.new_context() as context:
        yield (console := Console(context, server.url))
    assert console.faults == []
