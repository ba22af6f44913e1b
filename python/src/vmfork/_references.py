"""How a call names a sandbox, a snapshot or a record. E2B's objects are known by their attributes."""

from __future__ import annotations

from typing import Protocol, TypeAlias
from urllib.parse import quote

from ._results import Checkpoint, Record, Snapshot, Vm


class HasSandboxId(Protocol):
    @property
    def sandbox_id(self) -> str: ...


SandboxRef: TypeAlias = str | Vm | HasSandboxId
SnapshotRef: TypeAlias = str | Checkpoint | Snapshot
RecordRef: TypeAlias = SandboxRef | SnapshotRef | Record


def id_of(reference: RecordRef) -> str:
    if isinstance(reference, Vm | Checkpoint | Snapshot | Record):
        return reference.id
    text = getattr(reference, "sandbox_id", reference)
    if not isinstance(text, str):
        raise TypeError(
            f"Expected an id, a name, a result of vmfork's or an E2B Sandbox, but got {reference!r}."
        )
    return text


def optional_id(reference: RecordRef | None) -> str | None:
    return None if reference is None else id_of(reference)


def segment(reference: RecordRef) -> str:
    text = id_of(reference)
    # In a URL these would lead to another operation.
    if text in ("", ".", ".."):
        raise ValueError(f"{text!r} is no id or name. Pass one that the server gave.")
    return quote(text, safe="")
