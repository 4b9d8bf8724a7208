"""A sign-in to the web console, which exchanges an API key for a cookie."""

from pydantic import Field

from tunery.schemas.base import Output

COOKIE = "tunery_sign_in"
CSRF_HEADER = "Tunery-CSRF"
SIGN_IN_PATH = "/v1/sign_in"


class SignIn(Output):
    tenant: str | None = Field(description="The name of the tenant that is signed in. Null for the operator.")
    tenant_id: str | None = None
    key_id: str | None = None
    key_name: str | None = None
    scope: str = Field("full", description="The scope of the key that is signed in.")
    csrf_token: str = Field(description=f"Goes in the header {CSRF_HEADER} of each request that relies on the cookie.")
