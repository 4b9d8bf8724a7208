"""Signing in to the console, and out."""

from fastapi import Request, Response

from tunery.accounts import sign_ins
from tunery.api.guard import bearer_secret
from tunery.api.routing import ChangesAccess, TheCaller, ThePlatform, new_router
from tunery.core.ids import digest
from tunery.schemas.sign_ins import COOKIE, SIGN_IN_PATH, SignIn

router = new_router(SIGN_IN_PATH, "console")


@router.post("")
def sign_in(platform: ThePlatform, caller: TheCaller, request: Request, response: Response) -> SignIn:
    """Exchanges the key in the Authorization header for a cookie."""
    cookie = sign_ins.begin(platform, caller, digest(bearer_secret(request.headers)))
    # TLS ends at a proxy, so it is the browser that says whether there is any.
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, cookie, sign_ins.SECONDS, path="/v1", secure=secure, httponly=True, samesite="strict")
    return sign_ins.describe(platform, caller, cookie)


@router.get("")
def get_sign_in(platform: ThePlatform, caller: TheCaller, request: Request, response: Response) -> SignIn:
    response.headers["Cache-Control"] = "no-store"
    return sign_ins.describe(platform, caller, request.cookies.get(COOKIE, ""))


@router.delete("", status_code=204, dependencies=[ChangesAccess])
def sign_out(platform: ThePlatform, request: Request, response: Response) -> None:
    sign_ins.end(platform, request.cookies.get(COOKIE, ""))
    response.delete_cookie(COOKIE, path="/v1")
