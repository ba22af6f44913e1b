"""endurance_client.py SHARE: follows the `cat` commands of some sandboxes, and keeps making requests.

It prints "ok" or "failed" for each request, and "ready" once its streams are open. It ends with its input.
"""

import asyncio
import json
import random
import sys
import uuid
from collections.abc import Awaitable
from typing import TypeVar

from e2b import AsyncCommandHandle, AsyncSandbox

T = TypeVar("T")
PATIENCE_SECONDS = 60
PAUSE_SECONDS = 0.1


async def counted(request: Awaitable[T]) -> T | None:
    try:
        result = await asyncio.wait_for(request, PATIENCE_SECONDS)
    except Exception as error:
        print(f"A request failed: {error!r}", file=sys.stderr)
        print("failed")
        return None
    print("ok")
    return result


class Stream:
    def __init__(self, sandbox: AsyncSandbox, pid: int) -> None:
        self.sandbox = sandbox
        self._pid = pid
        self._output: asyncio.Queue[str] = asyncio.Queue()
        self._handle: AsyncCommandHandle | None = None

    async def open(self) -> None:
        self._handle = await self.sandbox.commands.connect(
            self._pid, timeout=0, on_stdout=self._output.put_nowait
        )

    async def echo(self) -> None:
        """Proves that the stream still delivers."""
        word, seen = uuid.uuid4().hex, ""
        await self.sandbox.commands.send_stdin(self._pid, word)
        while word not in seen:
            seen += await self._output.get()


async def run_command(sandbox: AsyncSandbox) -> None:
    word = uuid.uuid4().hex
    if (output := (await sandbox.commands.run(f"echo {word}")).stdout) != f"{word}\n":
        raise RuntimeError(f"echo {word} printed {output!r}.")


async def main(share: dict[str, list[int]]) -> None:
    streams: list[Stream] = []
    for sandbox_id, pids in share.items():
        if sandbox := await counted(AsyncSandbox.connect(sandbox_id)):
            streams += [Stream(sandbox, pid) for pid in pids]
    await asyncio.gather(*(counted(stream.open()) for stream in streams))
    print("ready")
    orphaned = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    while not orphaned.done():
        stream = random.choice(streams)
        await counted(stream.echo())
        await counted(run_command(stream.sandbox))
        await counted(stream.sandbox.get_info())
        await asyncio.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
