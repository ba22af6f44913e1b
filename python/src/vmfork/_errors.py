from __future__ import annotations

from typing import Any

import httpx


class VmforkError(Exception):
    """A request that the server refused or did not answer. Match on `code`, which is stable."""

    def __init__(
        self,
        code: str,
        message: str,
        details: dict[str, Any] | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        # Pickling calls the class with `args`, as when an error leaves a worker process.
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details = details or {}
        self.status = status
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


# For a proxy in front of the server, whose refusals have no code.
_CODES_OF_STATUSES = {429: "RESOURCE_LIMIT", 502: "CLOSED", 503: "CLOSED", 504: "TIMEOUT"}


def refusal(response: httpx.Response) -> VmforkError:
    status = response.status_code
    wait = response.headers.get("retry-after", "")
    retry_after = float(wait) if wait.isdecimal() else None
    try:
        error = response.json()["error"]
        return VmforkError(error["code"], error["message"], error.get("details"), status, retry_after)
    except (ValueError, TypeError, KeyError):
        if status not in _CODES_OF_STATUSES:
            return unreadable(response)
        message = f"The server answered {status}: {response.text[:500]}"
        return VmforkError(_CODES_OF_STATUSES[status], message, None, status, retry_after)


def unreadable(response: httpx.Response) -> VmforkError:
    message = (
        f"This is no reply of vmfork's: {response.status_code} {response.text[:200]!r}. "
        'Check that the address is the one that "vmfork serve" printed.'
    )
    return VmforkError("BAD_REPLY", message, None, response.status_code)


def unanswered(address: str, cause: httpx.RequestError) -> VmforkError:
    if isinstance(cause, httpx.ReadTimeout | httpx.WriteTimeout):
        return VmforkError("TIMEOUT", f"{address} did not answer in time. Raise request_timeout.")
    reason = str(cause) or type(cause).__name__
    return VmforkError(
        "CLOSED", f'{address} did not answer ({reason}). Check that "vmfork serve" runs there.'
    )
