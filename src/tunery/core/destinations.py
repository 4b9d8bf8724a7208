"""Checks a URL from a tenant against the operator's allowlist, TUNERY_ALLOWED_DESTINATIONS.

Without this check, a tenant's webhook or grader could reach any host that the server can (request forgery).
"""

from contextlib import suppress

from yarl import URL

from tunery.core.errors import ApiError
from tunery.core.settings import Settings


def allowed(settings: Settings, text: str) -> URL:
    """Return `text` parsed as a URL if it is allowed, or raise 400.

    Call the returned URL and not `text`, so that the check and the HTTP client cannot parse it differently.
    """
    advice = "Write it with http:// or https://, and with no user, password, '..', '\\' or '%'."
    with suppress(ValueError):
        url = URL(text)
        if _can_be_allowed(url):
            if any(_is_under(url, URL(prefix)) for prefix in (settings.allowed_destinations or "").split()):
                return url
            advice = "Ask the operator to add it to the allowed destinations."
    message = f"{text!r:.200} is not a destination that the operator allows. {advice}"
    raise ApiError(400, message, "url", "destination_not_allowed")


def _can_be_allowed(url: URL) -> bool:
    # Servers interpret credentials, dot segments and escapes differently, so such a URL could leave the prefix.
    ambiguous = url.user or url.password or any(mark in url.path for mark in ("..", "\\", "%"))
    return url.scheme in ("http", "https") and bool(url.host) and not ambiguous


def _is_under(url: URL, prefix: URL) -> bool:
    same_server = (url.scheme, url.host, url.port) == (prefix.scheme, prefix.host, prefix.port)
    return same_server and f"{url.raw_path}/".startswith(prefix.raw_path.rstrip("/") + "/")
