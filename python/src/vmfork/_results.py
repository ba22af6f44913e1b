"""What the server's replies become."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

Json = dict[str, Any]


def _time(text: str) -> datetime:
    # Python 3.10 does not read the Z.
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _optional_time(text: str | None) -> datetime | None:
    return None if text is None else _time(text)


@dataclass(frozen=True)
class Vm:
    """A sandbox as it was at the time of the reply. `e2b.Sandbox.connect(vm.id)` opens it in E2B's SDK."""

    id: str
    name: str | None
    state: str
    memory_mib: float | None
    vcpus: int | None
    expires_at: datetime | None

    @classmethod
    def from_json(cls, json: Json) -> Vm:
        return cls(
            id=json["id"],
            name=json["name"],
            # Replies about a VM that has just started give no state.
            state=json.get("state", "running"),
            memory_mib=json.get("memoryMiB"),
            vcpus=json.get("vcpus"),
            expires_at=_optional_time(json.get("expiresAt")),
        )


@dataclass(frozen=True)
class Fork:
    """The sandboxes that one call started, in the order of `children`. It can be indexed and iterated."""

    vms: list[Vm]
    snapshot: str
    timings: dict[str, float]

    @classmethod
    def from_json(cls, json: Json) -> Fork:
        return cls([Vm.from_json(vm) for vm in json["vms"]], json["snapshot"], json.get("timings", {}))

    def __iter__(self) -> Iterator[Vm]:
        return iter(self.vms)

    def __len__(self) -> int:
        return len(self.vms)

    def __getitem__(self, index: int) -> Vm:
        return self.vms[index]


@dataclass(frozen=True)
class Checkpoint:
    id: str
    expires_at: datetime

    @classmethod
    def from_json(cls, json: Json) -> Checkpoint:
        return cls(json["id"], _time(json["expiresAt"]))


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str | None
    kept_at: datetime | None
    metadata: Json
    own_bytes: int
    shared_bytes: int

    @classmethod
    def from_json(cls, json: Json) -> Snapshot:
        return cls(
            id=json["id"],
            name=json["name"],
            kept_at=_optional_time(json["keptAt"]),
            metadata=json["metadata"],
            own_bytes=json["ownBytes"],
            shared_bytes=json["sharedBytes"],
        )


@dataclass(frozen=True)
class Record:
    """A run or a snapshot in the lineage. It outlives what it describes."""

    id: str
    kind: Literal["run", "snapshot"]
    parent: str | None
    vm: str | None
    name: str | None
    created_at: datetime
    ended_at: datetime | None
    reason: str | None
    kept: bool
    metadata: Json
    timings: dict[str, float]

    @classmethod
    def from_json(cls, json: Json) -> Record:
        ended = json["ended"] or {}
        return cls(
            id=json["id"],
            kind=json["kind"],
            parent=json["parent"],
            vm=json["vm"],
            name=json["name"],
            created_at=_time(json["createdAt"]),
            ended_at=_optional_time(ended.get("at")),
            reason=ended.get("reason"),
            kept=json["kept"],
            metadata=json["metadata"],
            timings=json["timings"],
        )


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "modified", "removed"]
    type: Literal["file", "dir"]

    @classmethod
    def from_json(cls, json: Json) -> Change:
        return cls(json["path"], json["change"], json["type"])


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str
    signal: str | None
    out_of_memory: bool

    @classmethod
    def from_json(cls, json: Json) -> CommandResult:
        return cls(
            exit_code=json["exitCode"],
            stdout=json["stdout"],
            stderr=json["stderr"],
            signal=json.get("signal"),
            out_of_memory=json.get("outOfMemory", False),
        )
