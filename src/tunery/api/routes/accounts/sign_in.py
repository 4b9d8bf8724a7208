"""Routes for signing in to the web console and out of it."""

from fastapi import Request, Response

from tunery.accounts import sign_ins
from tunery.api.authentication import bearer_hash
from tunery.api.routing import ChangesAccess, TheCaller, ThePlatform, new_router
from tunery.schemas.sign_ins import COOKIE, SIGN_IN_PATH, SignIn

router = new_router(SIGN_IN_PATH, "console")


@router.post("")
def sign_in(platform: ThePlatform, caller: TheCaller, request: Request, response: Response) -> SignIn:
    """Exchange the key in the Authorization header for a cookie."""
    cookie = sign_ins.begin(platform, caller, bearer_hash(request.headers))
    # TLS ends at a proxy in front of this server, so only the browser's Origin header shows whether HTTPS is in use.
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        COOKIE, cookie, sign_ins.LIFETIME_SECONDS, path="/v1", secure=secure, httponly=True, samesite="strict"
    )
    return sign_ins.describe(platform, caller, cookie)


@router.get("")
def get_sign_in(platform: ThePlatform, caller: TheCaller, request: Request, response: Response) -> SignIn:
    """Return who is signed in, and the CSRF token that must accompany the cookie on other requests."""
    response.headers["Cache-Control"] = "no-store"
    return sign_ins.describe(platform, caller, request.cookies.get(COOKIE, ""))


@router.delete("", status_code=204, dependencies=[ChangesAccess])
def sign_out(platform: ThePlatform, request: Request, response: Response) -> None:
    sign_ins.end(platform, request.cookies.get(COOKIE, ""))
    response.delete_cookie(COOKIE, path="/v1")
