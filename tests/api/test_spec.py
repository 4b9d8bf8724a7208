"""Fuzzes every route of the OpenAPI spec with schemathesis."""

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support import tasks
from tests.support.furnished import SHORT, furnish
from tests.support.server import ADMIN_KEY, Server

pytestmark = [pytest.mark.services, pytest.mark.timeout(3600)]

OPEN = ("/healthz", "/v1/stripe/webhook")


@pytest.fixture
def site(tmp_path, tiny_entry, _outside, monkeypatch):
    """Yield a server, a tenant and real ids. The Hub and S3 are cut off, since the fuzzer makes up model sources."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", _outside.root)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    _outside.answer = lambda _: (200, {})
    with Server(tmp_path, tiny_entry, allowed_destinations=_outside.url) as server:
        tenant = server.tenant()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, validation=tasks.rows(1), max_steps=1))
        ids = furnish(tenant, job, _outside.url) | {"tenant": server.tenant("other").id, "month": "2026-03"}
        named = dict.fromkeys(["file", "training_file", "validation_file"], job.training_file) | {"job": job.id}
        named |= {"alias": ids["name"], "evaluation": ids["evaluation_id"], "grader": SHORT, "url": _outside.url}
        yield server, tenant, ids | named


def test_no_request_gets_a_500_or_a_reply_outside_the_spec_and_none_gets_in_without_a_key(site):
    server, tenant, real_ids = site
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    failures, reached = [], set()

    def probe(operation):
        key = ADMIN_KEY if operation.path.startswith(("/v1/admin", "/metrics")) else tenant.key
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])

        @settings(
            max_examples=max(6, settings().max_examples // 50),
            suppress_health_check=list(HealthCheck),
            phases=["generate"],
        )
        @given(cases, st.integers(0, 3))
        def run(case, made_up):
            if made_up < 3:  # an id that is made up gets no further than a 404
                for values in (case.path_parameters, case.body):
                    if isinstance(values, dict):
                        values |= {name: real_ids[name] for name in values.keys() & real_ids.keys()}
            reply = case.call(headers={"Authorization": f"Bearer {key}"}, timeout=120)
            assert reply.status_code < 500 or (reply.status_code == 503 and reply.json()["error"]["code"]), reply.text
            case.validate_response(reply, checks=[response_schema_conformance])
            reached.update([operation.label] * (reply.status_code < 300))

        run()

    for operation in sorted(operations, key=lambda each: each.method.upper() == "DELETE"):
        keyless = httpx.request(operation.method, server.url + operation.path)
        assert (keyless.status_code == 401) == (operation.path not in OPEN), operation.label
        try:
            probe(operation)
        except (Exception, BaseExceptionGroup) as error:
            failures.append(f"{operation.label}: {error!r:.500} {getattr(error, '__notes__', '')!s:.1500}")
    assert not failures, "\n\n".join(failures)
    assert len(reached) > len(operations) / 2
