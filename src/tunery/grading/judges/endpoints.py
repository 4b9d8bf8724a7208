"""Endpoints: outside services, such as a judge's API, that a tenant saves under a name with their URL and API key."""

import time
from dataclasses import dataclass, field

from cryptography.fernet import InvalidToken
from sqlmodel import Session
from yarl import URL

from tunery.core import destinations
from tunery.core.encryption import cipher
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, owned, read_page
from tunery.grading.tables import EndpointRow
from tunery.schemas.base import Deleted, Page
from tunery.schemas.graders import Service
from tunery.schemas.saved import Endpoint, EndpointRequest

MAX_ENDPOINTS = 100


@dataclass(frozen=True)
class Address:
    """Where an outside call goes. `endpoint_id` and the decrypted `key` are set only for a saved endpoint."""

    url: URL
    endpoint_id: str | None = None
    key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def without_key(self, text: str) -> str:
        """Return what the service said, with the key hidden, since a service may echo it in an error."""
        return text.replace(self.key, "[key]") if self.key else text


def set_endpoint(platform: Platform, tenant_id: str, name: str, request: EndpointRequest) -> Endpoint:
    """Create or replace an endpoint.

    The key is always replaced along with the URL, so that nobody can have a stored key sent to a different URL.
    """
    destinations.allowed(platform.settings, request.url)
    key = request.api_key.get_secret_value().strip() if request.api_key else ""
    if not (key.isascii() and key.isprintable()):
        raise ApiError(400, "api_key: it holds characters that no key has. Copy it again.", "api_key")
    encrypted_key = cipher(platform.settings).encrypt(key.encode()).decode() if key else None
    with platform.db.write() as session:
        row = _find(session, tenant_id, name)
        _require_revision(row, name, request.expected_revision)
        if not row:
            if count(session, owned(EndpointRow, tenant_id)) >= MAX_ENDPOINTS:
                raise ApiError(429, f"You have {MAX_ENDPOINTS} endpoints, which is the limit. Delete one.")
            row = EndpointRow(id=new_id("endpoint-"), tenant_id=tenant_id, name=name)
            session.add(row)
        row.url = request.url
        row.sealed_key = encrypted_key
        return _describe(row)


def list_endpoints(platform: Platform, tenant_id: str, paging: Paging, hide_queries: bool = False) -> Page[Endpoint]:
    """List the endpoints. `hide_queries` cuts off each URL's query string, in which some services take their key."""
    found = read_page(platform.db, owned(EndpointRow, tenant_id), EndpointRow, tenant_id, paging, _describe)
    for endpoint in found.data:
        if hide_queries and "?" in endpoint.url:
            endpoint.url = endpoint.url.partition("?")[0] + "?…"
    return found


def delete_endpoint(platform: Platform, tenant_id: str, name: str, expected_revision: str | None = None) -> Deleted:
    with platform.db.write() as session:
        row = _get(session, tenant_id, name)
        _require_revision(row, name, expected_revision)
        row.deleted_at = time.time()
        row.sealed_key = None
    return Deleted(id=name, object="endpoint")


def address(platform: Platform, session: Session, tenant_id: str, name: str) -> Address:
    """Return an endpoint's URL and key. The URL is checked at each use, since the operator may no longer allow it."""
    row = _get(session, tenant_id, name)
    try:
        key = cipher(platform.settings).decrypt(row.sealed_key).decode() if row.sealed_key else None
    except InvalidToken:
        message = f"The key of {name} was encrypted under another TUNERY_SECRET_KEY. Set the endpoint again."
        raise ApiError(409, message, "endpoint") from None
    return Address(destinations.allowed(platform.settings, row.url), row.id, key)


def service_address(platform: Platform, tenant_id: str, service: Service) -> Address:
    """Return the address of a tenant's service, or raise if the operator does not allow it."""
    if not service.endpoint:
        return Address(destinations.allowed(platform.settings, service.url or ""))
    with platform.db.read() as session:
        return address(platform, session, tenant_id, service.endpoint)


def add_usage(platform: Platform, endpoint_id: str, input_tokens: int, output_tokens: int) -> None:
    with platform.db.write(exclusive=False) as session:
        row = session.get_one(EndpointRow, endpoint_id, with_for_update=True)
        row.input_tokens += input_tokens
        row.output_tokens += output_tokens


def _find(session: Session, tenant_id: str, name: str) -> EndpointRow | None:
    return session.exec(owned(EndpointRow, tenant_id).where(EndpointRow.name == name)).first()


def _get(session: Session, tenant_id: str, name: str) -> EndpointRow:
    if not (row := _find(session, tenant_id, name)):
        message = f"No endpoint has the name {name!r:.100}. Save one with: tunery endpoints set"
        raise ApiError(404, message, "endpoint", "not_found")
    return row


def _require_revision(row: EndpointRow | None, name: str, expected: str | None) -> None:
    if expected not in (None, _revision(row)):
        change = "deleted" if not row else "created" if expected == _revision(None) else "changed"
        message = f"The endpoint {name} was {change} meanwhile, so nothing was done."
        raise ApiError(409, message, "expected_revision", "endpoint_changed")


def _revision(row: EndpointRow | None) -> str:
    """Return a value that changes with the URL or the key. It hashes the encrypted key, so it says nothing about it."""
    return digest(f"{row.id} {row.url} {row.sealed_key}")[:16] if row else "none"


def _describe(row: EndpointRow) -> Endpoint:
    fields = row.model_dump(include={"id", "name", "url", "input_tokens", "output_tokens"})
    return Endpoint(
        **fields, created_at=int(row.created_at), has_key=row.sealed_key is not None, revision=_revision(row)
    )
