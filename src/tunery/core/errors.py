"""Refusals that reach a caller as an HTTP status."""


class ApiError(Exception):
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
