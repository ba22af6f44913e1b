"""Drives the gateway that python.test.ts starts with E2B's Python SDK."""

import asyncio
import io
import os
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import e2b
import pytest
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, SandboxState

# Without these the SDK would try E2B's own servers.
URL = os.environ["E2B_API_URL"]
assert "://127.0.0.1:" in URL
assert os.environ["E2B_SANDBOX_URL"] == URL


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_life_cycle() -> None:
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create("image", api_key="e2b_00")
    metadata = {"a b&": "ü%20+"}
    box = Sandbox.create(
        "image", metadata=metadata, envs={"A": "1"}, allow_internet_access=False
    )
    box.set_timeout(600)
    assert box.get_info().metadata == metadata
    assert box.get_metrics()[0].mem_total > 0
    box.update_network({"deny_out": ["0.0.0.0/0"]})

    first, second = box.fork(count=2)
    assert first.commands.run("echo $A").stdout == "1\n"
    assert second.pause()
    assert not second.is_running()
    paused = Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED]))
    assert [info.sandbox_id for info in paused.next_items()] == [second.sandbox_id]
    pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=2)
    assert [len(pages.next_items()), len(pages.next_items()), pages.has_next] == [
        2,
        1,
        False,
    ]
    assert Sandbox.connect(second.sandbox_id).is_running()

    snapshot = box.create_snapshot().snapshot_id
    assert [each.snapshot_id for each in box.list_snapshots().next_items()] == [
        snapshot
    ]
    assert Sandbox.create(snapshot).kill()
    assert Sandbox.delete_snapshot(snapshot)
    assert [box.kill(), box.kill()] == [True, False]
    with pytest.raises(e2b.SandboxNotFoundException):
        box.get_info()
    with pytest.raises(e2b.SandboxNotRunningException):
        box.commands.run("true")


def test_commands_and_files(tmp_path: Path) -> None:
    box = Sandbox.create("image")
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("echo no >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.3)
    with pytest.raises(e2b.AuthenticationException):
        box.commands.run("true", user="no-such-user")
    cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
    assert cat.pid in [each.pid for each in box.commands.list()]
    box.commands.send_stdin(cat.pid, "in")
    box.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "in"

    watch = box.files.watch_dir(str(tmp_path))
    path, large = str(tmp_path / 'a "b"'), os.urandom(2_000_000)
    box.files.write(path, large)
    assert box.files.read(path, format="bytes") == large
    box.files.write(path, io.BytesIO(large[::-1]), gzip=True)
    assert b"".join(box.files.read(path, format="stream")) == large[::-1]
    eventually(lambda: 'a "b"' in [event.name for event in watch.get_new_events()])
    watch.stop()
    box.files.write_files(
        [{"path": path, "data": "ü"}, {"path": f"{tmp_path}/d/e", "data": b""}]
    )
    assert [each.name for each in box.files.list(str(tmp_path), depth=2)] == [
        'a "b"',
        "d",
        "e",
    ]
    assert box.files.get_info(path).size == 2
    with urllib.request.urlopen(
        box.download_url(path, use_signature_expiration=600)
    ) as reply:
        assert reply.read().decode() == "ü"
    box.files.remove(path)
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read(path)


def test_async(tmp_path: Path) -> None:
    async def main() -> None:
        [box] = await (await AsyncSandbox.create("image")).fork()
        events: asyncio.Queue[e2b.FilesystemEvent] = asyncio.Queue()
        watch = await box.files.watch_dir(str(tmp_path), events.put_nowait)
        await box.files.write(f"{tmp_path}/a", "text")
        assert (await events.get()).name == "a"
        await watch.stop()
        assert (await box.commands.run("cat a", cwd=str(tmp_path))).stdout == "text"

        screen = bytearray()
        size, envs = PtySize(rows=33, cols=99), {"HISTFILE": f"{tmp_path}/history"}
        shell = await box.pty.create(size, screen.extend, envs=envs)
        await box.pty.send_stdin(shell.pid, b"stty size; exit\n")
        await shell.wait()
        assert b"33 99" in screen

        job = await box.commands.run("sleep 600", background=True)
        assert await box.kill()
        with pytest.raises(e2b.SandboxNotRunningException):
            await job.wait()

    asyncio.run(main())


@pytest.mark.skipif(
    not URL.startswith("https"), reason="On HTTP/1.1 the SDK stalls at 200"
)
def test_more_than_200_open_commands() -> None:
    async def main() -> None:
        box = await AsyncSandbox.create("image")
        cat = await box.commands.run("cat", background=True, stdin=True)
        readers = await asyncio.gather(
            *(box.commands.connect(cat.pid) for _ in range(260))
        )
        await box.commands.send_stdin(cat.pid, "all")
        await box.commands.close_stdin(cat.pid)
        assert {(await reader.wait()).stdout for reader in [cat, *readers]} == {"all"}

    asyncio.run(main())
