import shutil

import pytest

from tests.support.browser import Console
from tests.support.played import listening
from tunery.accounts import tenants


@pytest.fixture
def database_url(_sqlite_template, tmp_path):
    """The pages are the same on either database, so they are tried on one."""
    return f"sqlite:///{shutil.copy(_sqlite_template, tmp_path)}"


@pytest.fixture
def staged(browser, stage):
    """A console that is signed in to the staged server. Its `client` calls the API with the same key."""
    key = tenants.create_tenant(stage.platform, "acme", None).api_key
    with listening(stage) as url, browser.new_context() as context:
        console = Console(context, url)
        console.client = stage.client(key)
        console.sign_in(key)
        yield console
    assert console.faults == []
