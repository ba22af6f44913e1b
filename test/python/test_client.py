"""The client on a daemon's socket. Commands run on this machine, in a new directory for each sandbox."""

import asyncio
import os
import uuid
from datetime import datetime, timedelta, timezone

import pytest

import vmfork

STORE = os.environ["VMFORK_TEST_STORE"]


@pytest.fixture(scope="module")
def client():
    with vmfork.Client(store=STORE) as client:
        yield client


@pytest.fixture
def box(client):
    yield client.create("image")
    for vm in client.vms():
        client.kill(vm)


def code_of(call, *args, **options):
    with pytest.raises(vmfork.VmforkError) as caught:
        call(*args, **options)
    return caught.value.code


def test_commands_and_files(client, box):
    result = client.run(box, 'cat; echo "$WORD" >&2; exit 3', stdin="in", envs={"WORD": "é"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "in", "é\n")
    assert client.run(box, ["echo", "$HOME *"]).stdout == "$HOME *\n"
    data = bytes(range(256))
    client.write_file(box, "a b/c&d?.bin", data)
    assert client.read_file(box, "a b/c&d?.bin") == data
    assert client.run(box, "ls", cwd="a b").stdout == "c&d?.bin\n"
    assert code_of(client.read_file, box, "missing") == "FILE_NOT_FOUND"
    assert code_of(client.run, box, "sleep 600", timeout=0.05) == "TIMEOUT"


def test_each_child_has_its_own_options(client, box):
    children = [{"envs": {"SEED": str(n)}, "metadata": {"n": n}} for n in range(3)]
    fork = client.fork(box, children=children, name="try", metadata={"task": "t"}, timeout=600)
    assert [child.name for child in fork] == ["try-1", "try-2", "try-3"]
    assert [client.run(child, "echo $SEED").stdout for child in fork] == ["0\n", "1\n", "2\n"]
    assert client.record(fork[2]).metadata == {"task": "t", "n": 2}
    assert fork[0].expires_at > datetime.now(timezone.utc)
    assert client.fork(fork[0])[0].expires_at is not None
    assert client.fork(fork[0], timeout=None)[0].expires_at is None
    assert code_of(client.fork, box, 1001) == "INVALID_ARGUMENT"


def test_rewards_and_lineage(client, box):
    fork = client.fork(box, 3)
    client.kill(fork[1])
    for child, reward in zip(fork, [0.2, 0.9, 0.5], strict=True):
        client.set_reward(child, reward)
    found = client.find(under=box, metadata={"reward": {"gte": 0.5}}, order_by="reward", descending=True)
    assert [(run.vm, run.reason) for run in found] == [(fork[1].id, "killed"), (fork[2].id, None)]
    assert [each.id for each in client.ancestors(found[0])][:2] == [fork.snapshot, client.record(box).id]
    assert [each.kind for each in client.descendants(box)] == ["snapshot", "run", "run", "run"]
    assert len(client.descendants(box, max_depth=1)) == 1
    assert len(client.find(vm=box, since=datetime.now() - timedelta(hours=1), kind="run")) == 1
    assert client.find(vm=box, before=datetime.now() - timedelta(hours=1)) == []
    assert client.set_metadata(fork[0], {"note": "x"}).metadata == {"reward": 0.2, "note": "x"}
    assert client.set_metadata(fork[0], {"note": "y"}, replace=True).metadata == {"note": "y"}


def test_checkpoints_and_snapshots(client, box):
    point = client.checkpoint(box, timeout=600)
    assert client.rollback(box, point).id == box.id
    assert client.record(box).parent == point.id
    assert len(client.restore(point, 2)) == 2
    name = f"odd/name {uuid.uuid4().hex}?"
    assert client.keep(point, name, metadata={"step": 1}).id == point.id
    assert client.record(name).metadata == {"step": 1}
    assert code_of(client.snapshot, box, name) == "ALREADY_EXISTS"
    kept = client.snapshot(box, name, replace=True)
    assert kept.id in [each.id for each in client.snapshots()]
    client.delete_snapshot(name)
    assert code_of(client.create, name) == "NOT_FOUND"


def test_life_cycle(client, box):
    assert client.set_timeout(box, 600).expires_at is not None
    assert client.set_timeout(box, None).expires_at is None
    assert (client.suspend(box), client.suspend(box)) == (True, False)
    assert client.get(box).state == "suspended"
    assert client.wake(box, timeout=600).expires_at is not None
    assert (client.kill(box), client.kill(box)) == (True, False)
    assert client.vms() == []
    assert box.id in [vm.id for vm in client.vms(ended=True)]


async def test_async_calls_run_side_by_side(box, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    async with vmfork.AsyncClient(store=STORE) as client:
        reader, writer = await client.fork(box, 2)
        read, _ = await asyncio.gather(
            client.run(reader, ["cat", str(pipe)]), client.run(writer, f"echo met > {pipe}")
        )
        assert read.stdout == "met\n"
        with pytest.raises(vmfork.VmforkError) as caught:
            await client.get("nobody")
        assert (caught.value.code, caught.value.status) == ("NOT_FOUND", 404)
