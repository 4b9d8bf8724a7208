"""The web console, and the routes that serve its files.

It is plain JavaScript modules with no build step. The files hold no data: the scripts call the same API as the SDK.
Start with `main.js`, which signs in and shows a page from `pages.js`. Each feature's pages have a folder. They are
built from `components/`, on top of `lib/`, which has the API client, the element builder, drafts and formatting.
"""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, RedirectResponse

from tunery.core.errors import ApiError

# Trusted Types are required and no policy for them is allowed, so the browser refuses to turn any string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": POLICY, "Referrer-Policy": "same-origin", "Cache-Control": "no-cache"}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FOLDER = Path(__file__).parent
FILES = {
    "/console": _FOLDER / "index.html",
    **{f"/console/{path.relative_to(_FOLDER)}": path for path in _FOLDER.rglob("*") if path.suffix in _TYPES},
}
OPEN_PATHS = {"/", "/console/", *FILES}  # These paths need no API key or sign-in.

router = APIRouter(include_in_schema=False)


@router.get("/")
@router.get("/console/")
async def redirect_to_console() -> RedirectResponse:
    return RedirectResponse("/console")


@router.get("/console")
@router.get("/console/{asset:path}")
async def get_console_file(request: Request) -> FileResponse:
    if not (path := FILES.get(request.scope["path"])):
        raise ApiError(404, "The console has no such file.")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
