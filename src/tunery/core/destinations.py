"""Where the server will send a tenant's calls. Without this, a tenant could reach whatever the server can."""

from yarl import URL

from tunery.core.errors import ApiError
from tunery.core.settings import Settings


def allowed(settings: Settings, text: str) -> URL:
    """The very URL to call, so that the check and the client cannot read it differently."""
    try:
        url = URL(text)
        if any(_is_under(url, URL(prefix)) for prefix in (settings.allowed_destinations or "").split()):
            return url
    except ValueError:
        pass
    message = f"{text!r:.200} is not a destination that the operator allows. Ask for it in TUNERY_ALLOWED_DESTINATIONS."
    raise ApiError(400, message, "url", "destination_not_allowed")


def _is_under(url: URL, prefix: URL) -> bool:
    # Servers differ in what they make of these, so one could lead out from under the prefix.
    ambiguous = url.user or url.password or any(mark in url.path for mark in ("..", "\\", "%"))
    same_server = (url.scheme, url.host, url.port) == (prefix.scheme, prefix.host, prefix.port)
    return same_server and not ambiguous and f"{url.raw_path}/".startswith(prefix.raw_path.rstrip("/") + "/")
