"""The client on the port of `vmfork serve`, found through E2B's variables."""

import subprocess
import sys
from pathlib import Path

import pytest
from e2b import AsyncSandbox, Sandbox

import vmfork


@pytest.fixture
def client():
    with vmfork.Client() as client:
        yield client
        for vm in client.vms():
            client.kill(vm)


def test_sandboxes_pass_between_the_two_clients(client):
    box = Sandbox.create("image")
    fork = client.fork(box, children=[{"envs": {"SEED": str(n)}} for n in range(2)])
    child = Sandbox.connect(fork[1].id)
    assert child.commands.run("echo $SEED").stdout == "1\n"
    client.set_reward(child, 0.5)
    assert client.record(child.get_info()).metadata["reward"] == 0.5
    assert [run.vm for run in client.find(under=box, metadata={"reward": 0.5})] == [fork[1].id]
    assert client.kill(child)
    assert not child.is_running()


async def test_an_async_sandbox_outlives_a_rollback(client):
    box = await AsyncSandbox.create("image")
    async with vmfork.AsyncClient() as extras:
        await extras.rollback(box, await extras.checkpoint(box))
    assert (await box.commands.run("echo again")).stdout == "again\n"


def test_a_wrong_key_is_refused():
    with vmfork.Client(api_key="wrong") as client, pytest.raises(vmfork.VmforkError) as caught:
        client.vms()
    assert (caught.value.code, caught.value.status) == ("PERMISSION_DENIED", 401)


def test_the_example_keeps_the_best_candidate(client):
    example = Path(__file__).parents[2] / "python/examples/best_of_n.py"
    lines = subprocess.check_output([sys.executable, example, "image"], text=True).splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["1.00", "0.50", "0.25", "0.25"]
    best = client.record("best")
    assert best.metadata == {"candidate": "echo $(($1 > $2 ? $1 : $2))", "reward": 1}
    assert client.record(best.parent).metadata["reward"] == 1
    assert client.vms() == []
