"""The options of requests, and how they are written in the server's JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict

Metadata = Mapping[str, Any]
Strategy = Literal["auto", "live", "copy"]


class Network(TypedDict, total=False):
    allow: Sequence[str]
    deny: Sequence[str]
    dns: Sequence[str]


class Limits(TypedDict, total=False):
    cpus: float
    memory_mib: int
    processes: int


class Child(TypedDict, total=False):
    """What can differ between the sandboxes that one call starts."""

    name: str
    metadata: Metadata
    envs: Mapping[str, str]
    network: bool | Network
    limits: Limits


class StartOptions(Child, total=False):
    timeout: float | None
    on_timeout: Literal["kill", "suspend"]
    memory: Literal["auto", "shared", "lazy", "mapped"]


class CreateOptions(StartOptions, total=False):
    memory_mib: int
    vcpus: int


class Filter(TypedDict, total=False):
    kind: Literal["run", "snapshot"]
    name: str
    reason: str
    running: bool
    kept: bool
    before: datetime
    since: datetime
    metadata: Metadata
    order_by: str
    descending: bool
    limit: int


_JSON_NAMES = {
    "memory_mib": "memoryMiB",
    "on_timeout": "onExpiry",
    "order_by": "orderBy",
}


def to_json(options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """`kind` is the TypedDict that lists the names which are allowed."""
    if not isinstance(options, Mapping):
        raise TypeError(f"Expected a dict like vmfork.{kind.__name__}, but got {options!r}.")
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in kind.__annotations__:
            raise TypeError(f"There is no option {name!r}. Choose from {', '.join(kind.__annotations__)}.")
        if name == "timeout":
            # None is sent, since it lifts a deadline that would be inherited.
            fields["expiresInMs"] = milliseconds(value)
        elif name == "limits" and value is not None:
            fields[name] = to_json(value, Limits)
        elif isinstance(value, datetime):
            fields[name] = value.astimezone().isoformat(timespec="milliseconds")
        elif value is not None:
            fields[_JSON_NAMES.get(name, name)] = value
    return fields


def milliseconds(timeout: float | None) -> int | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, but is {timeout!r}.")
    if not 0 <= timeout < math.inf:
        raise ValueError(f"timeout must be finite and not negative, but is {timeout!r}.")
    return math.ceil(timeout * 1000)


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
