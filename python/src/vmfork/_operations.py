"""Each operation, written once. The clients turn these functions into their methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._call import Call, each, flag, nothing
from ._options import (
    Child,
    CreateOptions,
    Filter,
    Metadata,
    StartOptions,
    Strategy,
    given,
    milliseconds,
    to_json,
)
from ._references import RecordRef, SandboxRef, SnapshotRef, id_of, optional_id, segment
from ._results import Change, Checkpoint, CommandResult, Fork, Record, Snapshot, Vm

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _vm(sandbox: SandboxRef, rest: str = "") -> str:
    return f"/v1/vms/{segment(sandbox)}{rest}"


def _fan_out(count: int | None, children: Sequence[Child] | None) -> dict[str, Any]:
    return given(
        count=count, children=None if children is None else [to_json(one, Child) for one in children]
    )


def create(image: SnapshotRef, **options: Unpack[CreateOptions]) -> Call[Vm]:
    """Starts a sandbox from an image, a snapshot or a checkpoint."""
    body = {"from": id_of(image), **to_json(options, CreateOptions)}
    return Call("POST", "/v1/vms", lambda reply: Vm.from_json(reply["vms"][0]), body=body)


def restore(
    snapshot: SnapshotRef,
    count: int | None = None,
    *,
    children: Sequence[Child] | None = None,
    **options: Unpack[CreateOptions],
) -> Call[Fork]:
    """Starts up to 1000 sandboxes from an image, a snapshot or a checkpoint: all of them, or none."""
    body = {"from": id_of(snapshot), **_fan_out(count, children), **to_json(options, CreateOptions)}
    return Call("POST", "/v1/vms", Fork.from_json, body=body)


def fork(
    sandbox: SandboxRef,
    count: int | None = None,
    *,
    children: Sequence[Child] | None = None,
    strategy: Strategy | None = None,
    **options: Unpack[StartOptions],
) -> Call[Fork]:
    """Starts up to 1000 copies from this instant: all of them, or none. `children` has options for each."""
    body = {**_fan_out(count, children), **given(strategy=strategy), **to_json(options, StartOptions)}
    return Call("POST", _vm(sandbox, "/forks"), Fork.from_json, body=body)


def get(sandbox: SandboxRef) -> Call[Vm]:
    """Describes a sandbox, even one that has ended."""
    return Call("GET", _vm(sandbox), Vm.from_json)


def vms(*, ended: bool = False) -> Call[list[Vm]]:
    """Lists the running and suspended sandboxes, oldest first."""
    return Call("GET", "/v1/vms", each(Vm.from_json), query={"ended": ended})


def set_timeout(sandbox: SandboxRef, timeout: float | None) -> Call[Vm]:
    """Sets the deadline, in seconds from now. None lifts it."""
    return Call("PATCH", _vm(sandbox), Vm.from_json, body={"expiresInMs": milliseconds(timeout)})


def suspend(sandbox: SandboxRef) -> Call[bool]:
    """Saves a sandbox durably and ends its process. Gives False if it was suspended already."""
    return Call("POST", _vm(sandbox, "/suspend"), flag("suspended"), body={})


def wake(sandbox: SandboxRef, *, timeout: float | None = None) -> Call[Vm]:
    """Runs a suspended sandbox again."""
    return Call("POST", _vm(sandbox, "/wake"), Vm.from_json, body=given(expiresInMs=milliseconds(timeout)))


def kill(sandbox: SandboxRef) -> Call[bool]:
    """Ends a sandbox, and never its children. Gives False if it had ended already."""
    return Call("DELETE", _vm(sandbox), flag("killed"))


def run(
    sandbox: SandboxRef,
    cmd: str | Sequence[str],
    *,
    cwd: str | None = None,
    user: str | None = None,
    envs: Mapping[str, str] | None = None,
    stdin: str | None = None,
    timeout: float | None = None,
) -> Call[CommandResult]:
    """Runs a shell script, or a program and its arguments, to its end. One that fails is a result too."""
    body = given(cmd=cmd, cwd=cwd, user=user, envs=envs, stdin=stdin, timeoutMs=milliseconds(timeout))
    return Call("POST", _vm(sandbox, "/run"), CommandResult.from_json, body=body)


def read_file(sandbox: SandboxRef, path: str, *, user: str | None = None) -> Call[bytes]:
    """Reads a whole file."""
    return Call("GET", _vm(sandbox, "/files"), bytes, query=given(path=path, user=user), gives_bytes=True)


def write_file(sandbox: SandboxRef, path: str, data: str | bytes, *, user: str | None = None) -> Call[None]:
    """Writes a file, and makes its directories."""
    if not isinstance(data, str | bytes):
        raise TypeError(f"data must be str or bytes, but is {type(data).__name__}.")
    body = data.encode() if isinstance(data, str) else data
    return Call("PUT", _vm(sandbox, "/files"), nothing, query=given(path=path, user=user), body=body)


def changes(sandbox: SandboxRef, since: SnapshotRef) -> Call[list[Change]]:
    """Lists the paths that changed since a snapshot or checkpoint of the same image."""
    return Call("GET", _vm(sandbox, "/changes"), each(Change.from_json), query={"since": id_of(since)})


def checkpoint(
    sandbox: SandboxRef, *, timeout: float | None = None, strategy: Strategy | None = None
) -> Call[Checkpoint]:
    """Captures this instant without writing it durably. It lasts for `timeout` seconds, or an hour."""
    body = given(expiresInMs=milliseconds(timeout), strategy=strategy)
    return Call("POST", _vm(sandbox, "/checkpoints"), Checkpoint.from_json, body=body)


def rollback(sandbox: SandboxRef, to: SnapshotRef) -> Call[Vm]:
    """Takes a sandbox back to a checkpoint or snapshot. It keeps its id."""
    return Call("POST", _vm(sandbox, "/rollback"), Vm.from_json, body={"to": id_of(to)})


def snapshot(
    sandbox: SandboxRef, name: str | None = None, *, metadata: Metadata | None = None, replace: bool = False
) -> Call[Snapshot]:
    """Keeps this instant durably."""
    body = given(name=name, metadata=metadata, replace=replace)
    return Call("POST", _vm(sandbox, "/snapshots"), Snapshot.from_json, body=body)


def keep(
    checkpoint: SnapshotRef,
    name: str | None = None,
    *,
    metadata: Metadata | None = None,
    replace: bool = False,
) -> Call[Snapshot]:
    """Keeps a checkpoint durably, or gives a snapshot another name."""
    body = given(name=name, metadata=metadata, replace=replace)
    return Call("POST", f"/v1/snapshots/{segment(checkpoint)}/names", Snapshot.from_json, body=body)


def snapshots() -> Call[list[Snapshot]]:
    """Lists the kept snapshots and images, once for each name."""
    return Call("GET", "/v1/snapshots", each(Snapshot.from_json))


def delete_snapshot(snapshot: SnapshotRef) -> Call[int]:
    """Removes a name, all names of an id, or a checkpoint. Gives the bytes that this freed."""
    return Call("DELETE", f"/v1/snapshots/{segment(snapshot)}", lambda reply: int(reply["freedBytes"]))


def record(of: RecordRef) -> Call[Record]:
    """Gives a record of the lineage. A sandbox stands for its latest run."""
    return Call("GET", f"/v1/lineage/{segment(of)}", Record.from_json)


def set_metadata(of: RecordRef, metadata: Metadata, *, replace: bool = False) -> Call[Record]:
    """Sets these keys durably, even after the sandbox has ended. `replace` removes the other keys."""
    body = {"metadata": metadata, "replace": replace}
    return Call("PATCH", f"/v1/lineage/{segment(of)}", Record.from_json, body=body)


def set_reward(of: RecordRef, reward: float) -> Call[Record]:
    """Sets the metadata key `reward`."""
    return set_metadata(of, {"reward": float(reward)})


def find(
    *,
    under: RecordRef | None = None,
    parent: RecordRef | None = None,
    vm: SandboxRef | None = None,
    **conditions: Unpack[Filter],
) -> Call[list[Record]]:
    """Searches the lineage. `parent` gives the children of a record, and `under` all its descendants."""
    related = given(under=optional_id(under), parent=optional_id(parent), vm=optional_id(vm))
    return Call(
        "POST", "/v1/lineage", each(Record.from_json), body={**related, **to_json(conditions, Filter)}
    )


def ancestors(of: RecordRef) -> Call[list[Record]]:
    """Lists the ancestors, the parent first."""
    return Call("GET", f"/v1/lineage/{segment(of)}/ancestors", each(Record.from_json))


def descendants(of: RecordRef, *, max_depth: int | None = None) -> Call[list[Record]]:
    """Lists the descendants, generation by generation."""
    path = f"/v1/lineage/{segment(of)}/descendants"
    return Call("GET", path, each(Record.from_json), query=given(maxDepth=max_depth))
