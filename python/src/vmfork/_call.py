from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx

from ._errors import refusal, unreadable

T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    """A request, and how to read its reply. It does no I/O, so both clients can use it."""

    method: str
    path: str
    parse: Callable[[Any], T]
    query: Mapping[str, Any] | None = None
    body: Mapping[str, Any] | bytes | None = None
    gives_bytes: bool = False

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        if self.body is None:
            return http.build_request(self.method, self.path, params=self.query)
        if isinstance(self.body, bytes):
            content, kind = self.body, "application/octet-stream"
        else:
            content, kind = (
                json.dumps(self.body, allow_nan=False, default=_plain).encode(),
                "application/json",
            )
        headers = {"content-type": kind}
        return http.build_request(self.method, self.path, params=self.query, content=content, headers=headers)

    def result(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise refusal(response)
        try:
            return self.parse(response.content if self.gives_bytes else response.json())
        except (ValueError, TypeError, KeyError) as cause:
            raise unreadable(response) from cause


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # Rewards often come as scalars or arrays of NumPy or PyTorch.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is not JSON. Use dicts, lists, strings, numbers, booleans and None.")


def each(parse: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda items: [parse(item) for item in items]


def flag(name: str) -> Callable[[Any], bool]:
    return lambda reply: bool(reply[name])


def nothing(_reply: Any) -> None:
    return None
