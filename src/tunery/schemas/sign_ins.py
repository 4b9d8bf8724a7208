"""A sign-in to the console."""

from pydantic import Field

from tunery.schemas.base import Output

COOKIE = "tunery_sign_in"
CSRF_HEADER = "Tunery-CSRF"
SIGN_IN_PATH = "/v1/sign_in"


class SignIn(Output):
    tenant: str | None = Field(description="Its name. Null for the operator.")
    csrf_token: str = Field(description=f"Goes in the header {CSRF_HEADER} of each request that relies on the cookie.")
