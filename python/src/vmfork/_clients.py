from __future__ import annotations

import os
from collections.abc import Callable, Coroutine
from functools import update_wrapper
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import httpx

from . import _operations as operations
from ._call import Call
from ._endpoint import Endpoint, find_endpoint
from ._errors import unanswered

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")

_CONNECT_SECONDS = 10
# A command holds a connection while it runs, so a cap would leave `kill` waiting behind the commands.
# The server keeps an idle connection for 620 s. After httpx's own 5 s, a call would first reconnect.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=300)


def _http_options(endpoint: Endpoint, request_timeout: float | None) -> dict[str, Any]:
    return {
        "base_url": endpoint.url,
        "headers": endpoint.headers,
        "timeout": httpx.Timeout(request_timeout, connect=_CONNECT_SECONDS),
        "limits": _LIMITS,
    }


def _blocking(operation: Callable[P, Call[T]]) -> Callable[Concatenate[Client, P], T]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = operation(*args, **kwargs)
        try:
            return call.result(self._http.send(call.request(self._http)))
        except httpx.RequestError as cause:
            raise unanswered(self._address, cause) from cause

    _describe(method, operation)
    return method


def _awaitable(
    operation: Callable[P, Call[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = operation(*args, **kwargs)
        try:
            return call.result(await self._http.send(call.request(self._http)))
        except httpx.RequestError as cause:
            raise unanswered(self._address, cause) from cause

    _describe(method, operation)
    return method


def _describe(method: Any, operation: Callable[..., Any]) -> None:
    """Gives `help()` the operation's name, text and parameters."""
    update_wrapper(method, operation)
    parameters = signature(operation).parameters.values()
    method.__signature__ = Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters])


class Client:
    """Talks to the server at `url` or E2B_API_URL, or to the daemon of `store`. Threads can share it."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        request_timeout: float | None = None,
    ) -> None:
        endpoint = find_endpoint(url, api_key, store)
        transport = httpx.HTTPTransport(uds=endpoint.socket, limits=_LIMITS) if endpoint.socket else None
        self._address = str(endpoint)
        self._http = httpx.Client(transport=transport, **_http_options(endpoint, request_timeout))

    def close(self) -> None:
        """Closes the connections. The sandboxes run on."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create = _blocking(operations.create)
    restore = _blocking(operations.restore)
    fork = _blocking(operations.fork)
    get = _blocking(operations.get)
    vms = _blocking(operations.vms)
    set_timeout = _blocking(operations.set_timeout)
    suspend = _blocking(operations.suspend)
    wake = _blocking(operations.wake)
    kill = _blocking(operations.kill)
    run = _blocking(operations.run)
    read_file = _blocking(operations.read_file)
    write_file = _blocking(operations.write_file)
    changes = _blocking(operations.changes)
    checkpoint = _blocking(operations.checkpoint)
    rollback = _blocking(operations.rollback)
    snapshot = _blocking(operations.snapshot)
    keep = _blocking(operations.keep)
    snapshots = _blocking(operations.snapshots)
    delete_snapshot = _blocking(operations.delete_snapshot)
    record = _blocking(operations.record)
    set_metadata = _blocking(operations.set_metadata)
    set_reward = _blocking(operations.set_reward)
    find = _blocking(operations.find)
    ancestors = _blocking(operations.ancestors)
    descendants = _blocking(operations.descendants)


class AsyncClient:
    """As `Client`, for asyncio. Cancelling a call drops its connection, and the server undoes what it can."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        request_timeout: float | None = None,
    ) -> None:
        endpoint = find_endpoint(url, api_key, store)
        transport = httpx.AsyncHTTPTransport(uds=endpoint.socket, limits=_LIMITS) if endpoint.socket else None
        self._address = str(endpoint)
        self._http = httpx.AsyncClient(transport=transport, **_http_options(endpoint, request_timeout))

    async def close(self) -> None:
        """Closes the connections. The sandboxes run on."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    create = _awaitable(operations.create)
    restore = _awaitable(operations.restore)
    fork = _awaitable(operations.fork)
    get = _awaitable(operations.get)
    vms = _awaitable(operations.vms)
    set_timeout = _awaitable(operations.set_timeout)
    suspend = _awaitable(operations.suspend)
    wake = _awaitable(operations.wake)
    kill = _awaitable(operations.kill)
    run = _awaitable(operations.run)
    read_file = _awaitable(operations.read_file)
    write_file = _awaitable(operations.write_file)
    changes = _awaitable(operations.changes)
    checkpoint = _awaitable(operations.checkpoint)
    rollback = _awaitable(operations.rollback)
    snapshot = _awaitable(operations.snapshot)
    keep = _awaitable(operations.keep)
    snapshots = _awaitable(operations.snapshots)
    delete_snapshot = _awaitable(operations.delete_snapshot)
    record = _awaitable(operations.record)
    set_metadata = _awaitable(operations.set_metadata)
    set_reward = _awaitable(operations.set_reward)
    find = _awaitable(operations.find)
    ancestors = _awaitable(operations.ancestors)
    descendants = _awaitable(operations.descendants)
