"""The advice about keys, limits, prices, storage and what does not exist."""

import json
import re
from functools import partial
from unittest.mock import patch

import httpx
import pytest
from starlette.testclient import TestClient

from tests.advice.conftest import OUTSIDE
from tests.support import storing, tasks
from tests.support.furnished import SHORT, upload_bundle
from tests.support.server import ADMIN_KEY
from tunery.accounts.webhooks import reconciler as webhook_reconciler
from tunery.accounts.webhooks.tables import WebhookRow
from tunery.billing import ledger
from tunery.core import destinations, leases
from tunery.core.errors import ApiError
from tunery.core.settings import Settings

pytestmark = pytest.mark.long

EVALUATE = f"evaluations create --model {tasks.MODEL} --data rows.jsonl --grader short.json --no-wait"
FORMULA = json.dumps({"type": "multi", "graders": {"a": SHORT}, "calculate_output": "F"}).encode()


@pytest.mark.parametrize(
    ("limit", "most", "resource", "create", "advice", "remedy"),
    [
        ("accounts.keys.MAX_KEYS", 2, "keys", "keys create {}", "Revoke one", "keys revoke {id}"),
        (
            "accounts.webhooks.service.MAX_WEBHOOKS",
            1,
            "webhooks",
            f"webhooks create {OUTSIDE}/{{}}",
            "Delete one",
            "webhooks delete {id}",
        ),
        (
            "grading.judges.endpoints.MAX_ENDPOINTS",
            1,
            "endpoints",
            f"endpoints set {{}} {OUTSIDE}",
            "Delete one",
            "endpoints delete {name}",
        ),
        (
            "grading.saved.service.MAX_VERSIONS",
            1,
            "graders",
            "graders save {} short.json",
            "Delete a grader",
            "graders delete {name}",
        ),
        (
            "serving.aliases.service.MAX_ALIASES",
            1,
            "aliases",
            f"aliases set {{}} {tasks.MODEL}",
            "Delete one",
            "aliases delete {name}",
        ),
        ("evaluations.service.MAX_UNFINISHED", 1, "evaluations", EVALUATE, "or delete one", "evaluations delete {id}"),
    ],
)
def test_removing_one_makes_room_under_a_limit(user, monkeypatch, limit, most, resource, create, advice, remedy):
    monkeypatch.setattr(f"tunery.{limit}", most)
    user.run(create.format("first"))
    user.refused(create.format("second"), advice)
    user.run(remedy.format(**user.newest(resource)))
    user.run(create.format("second"))


def test_removing_a_mark_makes_room_for_another(user, monkeypatch):
    monkeypatch.setattr("tunery.trainer_jobs.review.marks.MAX_EXAMPLES", 1)
    job = user.start_job()
    user.stage.report(job, 1, [("a", 0), ("b", 1)])
    rollouts = user.http.get(f"/v1/fine_tuning/jobs/{job}/rollouts").json()["data"]
    first, second = (f"/v1/fine_tuning/jobs/{job}/marks/{rollout['id']}" for rollout in rollouts)
    assert user.http.put(first, json={"label": "good"}).is_success
    assert "Remove one" in user.http.put(second, json={"label": "good"}).text
    assert user.http.delete(first).is_success
    assert user.http.put(second, json={"label": "good"}).is_success


@pytest.mark.parametrize(
    "line",
    [
        "jobs get",
        "files delete",
        "adapters delete",
        "evaluations get",
        "promotions get",
        "keys revoke",
        "trainers get",
        "webhooks delete",
        "aliases history",
        "graders get",
        "deployments delete",
    ],
)
def test_what_is_not_found_can_be_listed(user, line):
    noun = re.search(r"List your (\w+) to find it", user.refused(f"{line} missing", "List your"))[1]
    user.run(f"{noun} list")


def test_a_missing_endpoint_or_bundle_is_supplied_as_told(user):
    (user.folder / "http.json").write_text('{"type": "http", "endpoint": "mine"}')
    user.refused("graders save a http.json", "Save one with: tunery endpoints set")
    user.run(f"endpoints set mine {OUTSIDE}")
    user.run("graders save a http.json")

    bundle = upload_bundle(user.http).json()["id"]
    user.run(f"storage delete-bundle {bundle}")
    user.follow(user.refused(f"storage delete-bundle {bundle}", "To find it"))
    body = tasks.job_body(storing.upload(user.http, 1).json()["id"])
    body["method"]["reinforcement"]["grader"]["bundle"] = bundle
    assert "Upload the folder again" in user.http.post("/v1/fine_tuning/jobs", json=body).text
    body["method"]["reinforcement"]["grader"]["bundle"] = upload_bundle(user.http).json()["id"]
    assert user.http.post("/v1/fine_tuning/jobs", json=body).is_success


def test_an_endpoint_whose_key_cannot_be_used_is_set_again(user, monkeypatch):
    (user.folder / "http.json").write_text('{"type": "http", "endpoint": "mine"}')
    set_endpoint = f"endpoints set mine {OUTSIDE} --key-variable KEY"
    user.refused(set_endpoint, "Copy it again", KEY="sk-\u200ba")
    user.run(set_endpoint, KEY="sk-a")
    monkeypatch.setattr(user.stage.platform.settings, "secret_key", Settings(secret_key="b" * 44).secret_key)
    user.refused("graders save a http.json", "Set the endpoint again")
    user.run(set_endpoint, KEY="sk-a")
    user.run("graders save a http.json")


@pytest.mark.parametrize("url", ["a.test/v1", "https://me:secret@a.test/v1", "https://a.test/v1/a%25"])
def test_the_operator_is_asked_to_allow_only_a_destination_that_can_be_allowed(url):
    with pytest.raises(ApiError, match="Write it with http:// or https://, and with no user"):
        destinations.allowed(Settings(), url)
    rewritten = "https://a.test/v1?version=1"
    with pytest.raises(ApiError, match="add it to the allowed destinations"):
        destinations.allowed(Settings(), rewritten)
    assert destinations.allowed(Settings(allowed_destinations=rewritten), rewritten)


def test_the_admin_key_acts_for_a_tenant_as_told(user):
    only_one_key = {"TUNERY_API_KEY": ADMIN_KEY, "TUNERY_ADMIN_KEY": ""}
    user.refused("jobs list", "tunery --tenant NAME jobs list", **only_one_key)
    user.run("tenants create acme")
    user.refused("--tenant acme jobs list", "Use the tenant's id instead", **only_one_key)
    user.run(f"--tenant {user.id} jobs list", **only_one_key)


def test_a_missing_key_is_supplied_as_told(user):
    user.refused("tenants list", "Set TUNERY_ADMIN_KEY", TUNERY_API_KEY="", TUNERY_ADMIN_KEY="")
    user.refused("jobs list", "gets one with: tunery tenants create", TUNERY_API_KEY="")
    key = re.search(r"TUNERY_API_KEY=(\S+)", user.run("tenants create new", TUNERY_API_KEY=""))[1]
    user.refused("jobs list", "Copy it again", TUNERY_API_KEY=f"{key}\u200b")
    user.run("jobs list", TUNERY_API_KEY=key)
    assert "'Authorization: Bearer <key>'" in user.stage.client("").get("/v1/files").text
    assert user.stage.client(key).get("/v1/files").is_success


@pytest.mark.parametrize(
    ("restriction", "remedy"),
    [("--suspend", "--resume"), ("--model other", "--all-models"), ("--monthly-cap 0", "--monthly-cap 5")],
)
def test_the_operator_can_lift_what_a_tenant_is_told_to_ask_about(user, restriction, remedy):
    user.run(f"tenants update {user.id} {restriction.replace('other', tasks.REAL_MODEL)}")
    user.refused(EVALUATE, "Ask the operator")
    user.run(f"tenants update {user.id} {remedy}")
    user.run(EVALUATE)


def test_a_used_idempotency_key_is_replaced_as_told(user):
    def create(name, idempotency_key):
        return user.http.post("/v1/keys", json={"name": name}, headers={"Idempotency-Key": idempotency_key})

    user.run(f"keys revoke {create('a', '1').json()['id']}")
    assert "Use a new Idempotency-Key" in create("a", "1").text
    assert "Use a new key" in create("b", "1").text
    assert create("a", "2").is_success


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("prices set", "at least one", f"prices set --model {tasks.REAL_MODEL} --input-price 1"),
        ("prices set --storage-price 1 --hardware cpu", "with no model or hardware", "prices set --storage-price 1"),
        ("prices set --storage-price 1 --from 2020-01-01", "Omit it to start now", "prices set --storage-price 1"),
        ("usage --month 2026-03 --start 2026-03-01", "not both", "usage --month 2026-03"),
        ("usage --month March", "as in 2026-03", "usage --month 2026-03"),
        ("traffic list --where since=March", "as in 2026-03-01 or", "traffic list --where since=2026-03-01"),
        ("traffic list --where until=noon", "or 2026-03-01T09:30", "traffic list --where until=2026-03-01T09:30"),
        ("tenants update {} --storage-quota 500", "as in 500MB", "tenants update {} --storage-quota 500MB"),
        ("tenants update {} --all-models --model a", "not both", "tenants update {} --all-models"),
    ],
)
def test_a_refused_command_works_once_changed_as_told(user, wrong, advice, right):
    user.refused(wrong.format(user.id), advice)
    user.run(right.format(user.id))


@pytest.mark.parametrize(
    "store",
    [
        lambda user: storing.upload(user.http, 100_000),
        lambda user: upload_bundle(user.http),
        lambda user: user.http.put("/v1/graders/a", json={"grader": SHORT}),
        lambda user: storing.evaluate(user.stage, user.http, storing.upload(user.http, 1).json()["id"]),
        lambda user: user.trained_model(),
    ],
    ids=["files", "bundles", "graders", "evaluations", "jobs"],
)
def test_what_the_quota_says_to_list_can_be_deleted_by_the_listed_id(user, store):
    store(user)
    user.run(f"tenants update {user.id} --storage-quota {sum(storing.used(user.http).values())}B")
    listing, deletion = re.findall(r"`tunery ([^`]+)`", user.refused("files upload rows.jsonl", "list them with"))
    largest = user.run(listing).splitlines()[2].split()[0]
    user.run(f"{deletion} {largest}")
    assert user.http.get("/v1/storage").json()["blocked"] is None


def test_a_price_that_has_taken_effect_is_replaced_by_a_new_one(user):
    price = json.loads(user.run("prices set --storage-price 1 --json"))["id"]
    user.refused(f"prices delete {price}", "Set a new one")
    user.run("prices set --storage-price 2")


def test_a_report_that_is_too_long_is_given_with_a_filter(user, monkeypatch):
    monkeypatch.setattr("tunery.billing.usage.MAX_LINES", 1)
    with user.stage.platform.db.write() as session:
        ledger.append(session, [ledger.Charge(user.id, "input_tokens", name, 1, 1, name) for name in "ab"])
    user.refused("usage --by model", "add a filter")
    user.run("usage --by model --model a")


@pytest.mark.parametrize(
    ("name", "wrong", "advice", "right"),
    [
        ("short.json", json.dumps(SHORT).encode("utf-16"), "Save it as UTF-8", json.dumps(SHORT).encode()),
        (
            "short.json",
            FORMULA.replace(b"F", b"round(a)"),
            "Use the keys a, numbers",
            FORMULA.replace(b"F", b"floor(a)"),
        ),
        ("grader/requirements.txt", "# none".encode("utf-16"), "Save it as UTF-8", b"# none"),
    ],
    ids=["encoding", "formula", "requirements"],
)
def test_a_graders_file_is_accepted_once_changed_as_told(user, name, wrong, advice, right):
    (user.folder / "grader").mkdir()
    (user.folder / "grader/grader.py").write_text(tasks.LETTERS)
    create = f"jobs create --model {tasks.MODEL} --data rows.jsonl --no-wait --grader {name.partition('/')[0]}"
    (user.folder / name).write_bytes(wrong)
    user.refused(create, advice)
    (user.folder / name).write_bytes(right)
    user.run(create)


@pytest.mark.parametrize(
    ("group", "arguments"),
    [
        ("jobs", f"--model {tasks.MODEL} --data rows.jsonl --grader short.json --no-wait"),
        ("evaluations", EVALUATE.removeprefix("evaluations create")),
        ("deployments", f"{tasks.MODEL} --no-wait"),
        ("aliases", f"a {tasks.MODEL}"),
        ("graders", "a short.json"),
        ("endpoints", f"a {OUTSIDE}"),
        ("webhooks", OUTSIDE),
        ("files", "rows.jsonl"),
    ],
)
def test_the_command_that_an_empty_list_names_fills_it(user, group, arguments):
    command = re.search(r"with: tunery (.+)", user.run(f"{group} list"))[1]
    user.run(f"{command} {arguments}")
    assert "with: tunery" not in user.run(f"{group} list")


def test_a_sign_in_that_has_ended_or_been_replaced_is_renewed_as_told(user):
    def sign_in():
        return browser.post("/v1/sign_in", headers=user.http.headers).json()["csrf_token"]

    def get(token):
        return browser.get("/v1/files", headers={"Tunery-CSRF": token})

    browser = TestClient(user.stage.app)
    token = sign_in()
    with patch("tunery.accounts.sign_ins.LIFETIME_SECONDS", -1):
        assert "Sign in again" in get(token).text
    assert get(sign_in()).is_success
    assert "Reload it" in get(token).text
    assert get(browser.get("/v1/sign_in").json()["csrf_token"]).is_success


def test_a_webhook_whose_secret_cannot_be_read_is_created_again(user, monkeypatch, _outside):
    def create():
        user.run(f"webhooks create {_outside.url}")
        return user.newest("webhooks")["id"]

    def deliver(webhook):
        user.run(f"webhooks test {webhook}")
        leases.step_once(platform.db, WebhookRow, partial(webhook_reconciler.step, platform), user.id)
        return user.newest(f"webhooks/{webhook}/deliveries")["error"]

    platform = user.stage.platform
    monkeypatch.setattr(
        platform.settings, "allowed_destinations", Settings(allowed_destinations=_outside.url).allowed_destinations
    )
    monkeypatch.setattr(_outside, "answer", lambda _: (200, {}))
    earlier = create()
    monkeypatch.setattr(platform.settings, "secret_key", Settings(secret_key="b" * 44).secret_key)
    assert "Create the webhook again" in deliver(earlier)
    user.run(f"webhooks delete {earlier}")
    assert deliver(create()) is None


def test_the_base_url_is_corrected_as_told(user):
    another_site = httpx.MockTransport(lambda _: httpx.Response(200, html="<p>Welcome</p>"))
    with patch("tunery.sdk.client.httpx.Client", partial(httpx.Client, transport=another_site)):
        user.refused("jobs list", "Check TUNERY_BASE_URL", TUNERY_BASE_URL=OUTSIDE)
    user.run("jobs list", TUNERY_BASE_URL="http://test")
