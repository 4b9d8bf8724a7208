import pytest

from tests.support import stripe as stand_in
from tests.support.shop import Shop


@pytest.fixture(scope="module")
def _stripe():
    with stand_in.running() as running:
        yield running


@pytest.fixture
def stripe(_stripe):
    _stripe.reset()
    yield _stripe
    assert not _stripe.invalid


@pytest.fixture
def shop(platform, stripe, clock):
    return Shop(platform, stripe)
