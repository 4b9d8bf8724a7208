"""A change to an endpoint or a saved grader is refused if that has changed since the caller read it."""

import json

import pytest

from tunery import APIError


def test_an_endpoint_is_changed_only_at_the_expected_revision(tenant, outside):
    endpoints = tenant.sdk.endpoints
    (first,) = endpoints.list()
    with pytest.raises(APIError, match="created meanwhile"):
        endpoints.set("outside", outside.url, expected_revision="none")
    second = endpoints.set("outside", outside.url, api_key="sk-other", expected_revision=first.revision)
    with pytest.raises(APIError, match="changed meanwhile"):
        endpoints.set("outside", outside.url, expected_revision=first.revision)
    with pytest.raises(APIError, match="changed meanwhile"):
        endpoints.delete("outside", expected_revision=first.revision)
    assert endpoints.list() == [second] and "sk-" not in json.dumps(second.model_dump())
    endpoints.delete("outside", expected_revision=second.revision)
    with pytest.raises(APIError, match="deleted meanwhile"):
        endpoints.set("outside", outside.url, expected_revision=second.revision)


def test_a_grader_is_deleted_only_at_the_expected_version(tenant):
    for words in (1, 2):
        tenant.sdk.graders.save("short", {"type": "length", "max_words": words})
    with pytest.raises(APIError, match="Version 2 of short was saved meanwhile"):
        tenant.sdk.graders.delete("short", expected_version=1)
    tenant.sdk.graders.delete("short", expected_version=2)
    assert tenant.sdk.graders.list() == []
