"""The server's exceptions: a refused request, an outage of a service that it needs, and a failed start."""


class ApiError(Exception):
    """An error that reaches the caller as an HTTP status with an OpenAI-style body.

    `param` names the request's field at fault, `code` is a stable name for programs, and `retry_after` is in seconds.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after = retry_after


class OutageError(Exception):
    """The blob store or the cluster cannot be reached. The message is safe to log."""


class StartupError(Exception):
    """The server cannot start; the message is for the operator."""


def in_use(name: str, users: list[str]) -> ApiError:
    """Return the 409 for deleting `name` while `users`, such as jobs or aliases, still need it."""
    message = f"{name} is in use by {', '.join(users)}."
    if any(user.startswith("the alias") for user in users):
        message += " An alias needs its model, its canary and what a rollback would bring back."
    return ApiError(409, f"{message} Delete it once nothing needs it.", code="in_use")
