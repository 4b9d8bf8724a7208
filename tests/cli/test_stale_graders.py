"""The commands that change a saved grader or an endpoint refuse if it has changed since the user read it."""

import json

import pytest

pytestmark = pytest.mark.services


def test_a_grader_is_saved_and_deleted_only_at_the_expected_version(tunery, tenant, tmp_path):
    for words in (1, 2):
        (tmp_path / f"{words}.json").write_text(json.dumps({"type": "length", "max_words": words}))
    tunery("graders", "save", "short", "1.json", "--expected-version", 0)
    assert "Version 1 of short" in tunery("graders", "save", "short", "2.json", "--expected-version", 0, code=1).stderr
    tunery("graders", "save", "short", "2.json", "--expected-version", 1)
    assert "Version 2 of short" in tunery("graders", "delete", "short", "--expected-version", 1, code=1).stderr
    tunery("graders", "delete", "short", "--expected-version", 2)
    assert tenant.sdk.graders.list() == []


def test_an_endpoint_is_set_and_deleted_only_at_the_listed_revision(tunery, tenant, outside):
    (listed,) = json.loads(tunery("endpoints", "list", "--json").stdout)
    change = ["endpoints", "set", "outside", f"{outside.url}/next", "--expected-revision"]
    assert "created meanwhile" in tunery(*change, "none", code=1).stderr
    changed = json.loads(tunery(*change, listed["revision"], "--json").stdout)
    delete = ["endpoints", "delete", "outside", "--expected-revision"]
    assert "changed meanwhile" in tunery(*delete, listed["revision"], code=1).stderr
    tunery(*delete, changed["revision"])
    assert tenant.sdk.endpoints.list() == []
