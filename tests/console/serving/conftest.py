import pytest

from tests.support import tiny
from tests.support.tasks import MODEL


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory, tiny_entry):
    return tiny.save_adapter(tiny_entry, tmp_path_factory.mktemp("adapter"), use_rslora=True)


@pytest.fixture
def adapter(tenant, adapter_folder):
    return tenant.sdk.adapters.upload(MODEL, adapter_folder).model


@pytest.fixture
def lose_next_reply(console):
    """Return a function that lets the next POST to a path reach the server, and loses its reply."""
    patterns = []

    def lose(route):
        if route.request.method != "POST" or not patterns:
            return route.fallback()
        patterns.pop()
        route.fetch()
        return route.abort()

    def arm(path):
        patterns.append(path)
        console.page.route(f"**/v1{path}", lose)

    return arm
