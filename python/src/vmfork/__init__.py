"""A client for `vmfork serve`: forks, checkpoints, rollback and lineage, beside E2B's SDK."""

from ._clients import AsyncClient, Client
from ._errors import VmforkError
from ._options import Child, Limits, Network
from ._results import Change, Checkpoint, CommandResult, Fork, Record, Snapshot, Vm

__all__ = [
    "AsyncClient",
    "Change",
    "Checkpoint",
    "Child",
    "Client",
    "CommandResult",
    "Fork",
    "Limits",
    "Network",
    "Record",
    "Snapshot",
    "Vm",
    "VmforkError",
]
