import os

import pytest
from hypothesis import settings

from tests.support import outside as outside_services
from tests.support import tasks, tiny
from tests.support.server import Server

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.register_profile("thorough", derandomize=False, max_examples=3000, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Left in its place near the end, that test would keep one core busy for minutes after the rest."""
    items.sort(key=lambda item: item.path.name != "test_many_jobs.py")


@pytest.fixture(scope="session", autouse=True)
def _no_outside_settings():
    for name in [name for name in os.environ if name.startswith("TUNERY_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def tiny_entry(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def _outside():
    with outside_services.running() as running:
        yield running


@pytest.fixture
def outside(_outside, tenant):
    """The tenant has it saved as the endpoint `outside`."""
    _outside.requests.clear()
    tenant.sdk.endpoints.set("outside", _outside.url, api_key="sk-secret")
    return _outside


@pytest.fixture(scope="session")
def package_index(tmp_path_factory):
    return tmp_path_factory.mktemp("index")


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_entry, _outside, package_index):
    settings = {
        "max_loaded_adapters": 2,
        "allowed_destinations": _outside.url,
        "package_index": package_index.as_uri(),
        "metrics_key": "scraper",
    }
    long = tiny_entry.model_copy(update={"id": "test/long", "context_length": 8192})
    with Server(tmp_path_factory.mktemp("server"), tiny_entry, long, **settings) as server:
        yield server


@pytest.fixture
def tenant(server):
    tenant = server.tenant()
    yield tenant
    for job in tenant.sdk.jobs.list():
        if not job.finished:
            tenant.http.post(f"/v1/fine_tuning/jobs/{job.id}/cancel")


@pytest.fixture(scope="session")
def trained(server):
    """A tenant and its one finished job."""
    tenant = server.tenant("trained")
    job = tasks.start(
        tenant, validation=tasks.rows(3), max_steps=24, eval_interval=8, batch_size=8, suffix="my letters"
    )
    return tenant, tenant.sdk.jobs.wait(job, timeout=120)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import server

    with server(durable=False) as running:
        yield running


@pytest.fixture(scope="session")
def _s3(tmp_path_factory):
    from tests.support.s3 import server

    with server(tmp_path_factory.mktemp("s3") / "data") as running:
        yield running


@pytest.fixture
def s3(_s3, monkeypatch):
    for name, value in _s3.variables.items():
        monkeypatch.setenv(name, value)
    return _s3


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def database_url(request, tmp_path):
    """Whatever uses it is part of the database seam's contract."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tunery.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def platform(tmp_path, database_url):
    from tunery.api.seams import open_platform
    from tunery.core.settings import Settings

    with open_platform(Settings(data_dir=tmp_path / "data", database_url=database_url), "http://test") as platform:
        yield platform


@pytest.fixture
def stage(platform):
    from tests.support.staged import Stage

    return Stage(platform)


@pytest.fixture
def clock(monkeypatch):
    from tests.support.shop import Clock

    return Clock(monkeypatch)
