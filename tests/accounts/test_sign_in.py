"""The console's cookie, and what protects it."""

import httpx
import pytest
from starlette.testclient import TestClient

from tests.support.server import ADMIN_KEY
from tunery.accounts import sign_ins


def sign_in(browser, key, **headers):
    reply = browser.post("/v1/sign_in", headers={"Authorization": f"Bearer {key}", **headers}).raise_for_status()
    browser.headers["Tunery-CSRF"] = reply.json()["csrf_token"]
    return reply


@pytest.fixture
def browser(server):
    with httpx.Client(base_url=server.url) as client:
        yield client


def test_the_cookie_is_out_of_scripts_reach_and_is_not_the_key(browser, tenant):
    cookie = sign_in(browser, tenant.key).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and tenant.key not in cookie
    assert browser.get("/v1/keys").json()["data"][0]["id"] == tenant.key_id
    assert browser.get("/v1/admin/tenants").status_code == 403
    assert "Secure" in sign_in(browser, tenant.key, Origin="https://tunery.example").headers["set-cookie"]


def test_the_cookie_alone_opens_nothing_but_its_own_token(browser, tenant):
    earlier = sign_in(browser, tenant.key).json()["csrf_token"]
    token = sign_in(browser, tenant.key).json()["csrf_token"]
    assert browser.post("/v1/sign_in").status_code == 401, "a cookie must not renew itself"
    del browser.headers["Tunery-CSRF"]
    for headers in ({}, {"Tunery-CSRF": earlier}, {"Tunery-CSRF": "é".encode()}):
        for method, path in [("POST", "/v1/keys"), ("GET", "/v1/keys"), ("DELETE", "/v1/sign_in")]:
            assert browser.request(method, path, headers=headers).json()["error"]["code"] == "csrf"
    reply = browser.get("/v1/sign_in", headers={"Origin": "https://elsewhere.example"})
    assert reply.json()["csrf_token"] == token and "access-control-allow-origin" not in reply.headers


def test_signing_out_and_revoking_the_key_each_end_a_copied_cookie(browser, tenant):
    cookie = sign_in(browser, tenant.key).cookies["tunery_sign_in"]
    browser.delete("/v1/sign_in").raise_for_status()
    assert browser.get("/v1/keys", headers={"Cookie": f"tunery_sign_in={cookie}"}).status_code == 401
    sign_in(browser, (key := tenant.sdk.keys.create("second")).api_key)
    tenant.sdk.keys.revoke(key.id)
    assert "revoked" in browser.get("/v1/keys").json()["error"]["message"]


def test_a_suspended_tenant_can_sign_out(browser, server, tenant):
    sign_in(browser, tenant.key)
    server.operator.tenants.update(tenant.id, suspended=True)
    statuses = [browser.get("/v1/keys").status_code, browser.delete("/v1/sign_in").status_code]
    server.operator.tenants.update(tenant.id, suspended=False)
    assert [*statuses, browser.get("/v1/keys").status_code] == [403, 204, 401]


def test_the_operator_signs_in_and_sees_the_queue(browser, tenant):
    assert sign_in(browser, ADMIN_KEY).json()["tenant"] is None
    assert (browser.get("/v1/admin/queue").status_code, browser.get("/v1/keys").status_code) == (200, 403)


def test_a_sign_in_ends_with_time_or_when_its_key_has_too_many(stage, monkeypatch):
    monkeypatch.setattr(sign_ins, "MAX_PER_KEY", 2)
    key, browsers = stage.tenant().headers["Authorization"][7:], [TestClient(stage.app) for _ in range(3)]
    for each in browsers:
        sign_in(each, key)
    assert [each.get("/v1/keys").status_code for each in browsers] == [401, 200, 200]
    monkeypatch.setattr(sign_ins, "LIFETIME_SECONDS", 0)
    stage.app.state.callers.clear()
    assert browsers[2].get("/v1/keys").status_code == 401


def test_the_page_has_a_strict_policy_and_no_other_file_is_served(browser, tenant):
    page = browser.get("/", follow_redirects=True)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy + page.text
    for path in ("/console/__init__.py", "/console/%2e%2e/app.py"):
        assert (browser.get(path).status_code, tenant.http.get(path).status_code) == (401, 404)
