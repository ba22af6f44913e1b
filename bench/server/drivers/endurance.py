"""endurance.py SANDBOXES CLIENTS MEAN_GAP_SECONDS: keeps two streams open to each sandbox.

For each line of its input it waits a random time, kills a random client process, replaces it, and prints
the totals so far.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from pathlib import Path

from e2b import AsyncSandbox

STREAMS_PER_SANDBOX = 2
Share = dict[str, list[int]]


class ClientProcess:
    """Runs endurance_client.py on a share of the sandboxes, and counts what it reports."""

    def __init__(self, share: Share, totals: Counter[str]) -> None:
        self._share = share
        self._totals = totals

    async def start(self) -> None:
        program = Path(__file__).with_name("endurance_client.py")
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, program, json.dumps(self._share), stdin=pipe, stdout=pipe
        )
        ready = asyncio.Event()
        self._reader = asyncio.create_task(self._count(ready))
        await ready.wait()

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    async def kill(self) -> None:
        self._process.kill()
        await self._process.wait()
        await self._reader

    async def _count(self, ready: asyncio.Event) -> None:
        assert self._process.stdout
        async for line in self._process.stdout:
            # A kill can come between a word and its line's end.
            word = line.strip()
            if word == b"ready":
                ready.set()
                continue
            self._totals["requests"] += 1
            self._totals["failed"] += word != b"ok"
        ready.set()


async def make_share(count: int, sandboxes: list[AsyncSandbox]) -> Share:
    share: Share = {}
    for _ in range(count):
        sandbox = await AsyncSandbox.create("image", timeout=86_400)
        sandboxes.append(sandbox)
        share[sandbox.sandbox_id] = []
        for _ in range(STREAMS_PER_SANDBOX):
            command = await sandbox.commands.run("exec cat", background=True, stdin=True, timeout=0)
            await command.disconnect()
            share[sandbox.sandbox_id].append(command.pid)
    return share


async def main(sandbox_count: int, client_count: int, mean_gap: float) -> None:
    chance = random.Random(1)
    sandboxes: list[AsyncSandbox] = []
    totals = Counter(requests=0, failed=0, killedClients=0)
    shares = await asyncio.gather(
        *(make_share(sandbox_count // client_count, sandboxes) for _ in range(client_count))
    )
    totals["streams"] = sum(len(pids) for share in shares for pids in share.values())
    clients = [ClientProcess(share, totals) for share in shares]
    for client in clients:
        await client.start()
    while await asyncio.to_thread(sys.stdin.readline):
        await asyncio.sleep(chance.expovariate(1 / mean_gap))
        if any(client.has_ended for client in clients):
            raise RuntimeError("A client ended by itself. Its output is above.")
        victim = chance.choice(clients)
        await victim.kill()
        totals["killedClients"] += 1
        await victim.start()
        print(json.dumps(totals))
    for client in clients:
        await client.kill()
    for sandbox in sandboxes:
        await sandbox.kill()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
