"""An error for a client, with its HTTP status."""

from typing import Any, Self

from hvd.base.errors import HVDError, first_line

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(HVDError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, HVDError):
            return cls(str(error))
        return cls(f"The request failed ({type(error).__name__}: {first_line(error)}).", None, 500)

    def as_json(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _ERROR_TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
