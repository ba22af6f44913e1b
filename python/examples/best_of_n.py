"""Best of N: tries each candidate fix in a fork of its own, records the rewards, and keeps the winner.

With the variables that "vmfork serve" prints, and any image that has a shell:

    python best_of_n.py IMAGE
"""

import argparse
import asyncio

import vmfork

# A policy would sample these. Each is meant to give the larger of two numbers.
CANDIDATES = [
    "echo $1",
    "echo $(($1 + $2))",
    "echo $(($1 > $2 ? $1 : $2))",
    "echo $(($1 < $2 ? $1 : $2))",
]
CASES = [(1, 2), (5, 3), (0, 7), (4, 4)]


async def score(client: vmfork.AsyncClient, child: vmfork.Vm) -> None:
    await client.run(child, 'echo "$CANDIDATE" > larger.sh')
    passed = 0
    for a, b in CASES:
        result = await client.run(child, ["sh", "larger.sh", str(a), str(b)], timeout=30)
        passed += result.stdout.strip() == str(max(a, b))
    await client.set_reward(child, passed / len(CASES))


async def main(image: str) -> None:
    async with vmfork.AsyncClient() as client:
        # The children inherit the deadline, which ends them all if this program dies.
        parent = await client.create(image, timeout=600)
        await client.run(parent, "echo 'exit 1' > larger.sh")
        fork = await client.fork(
            parent,
            children=[{"envs": {"CANDIDATE": text}, "metadata": {"candidate": text}} for text in CANDIDATES],
        )
        try:
            await asyncio.gather(*(score(client, child) for child in fork))
            ranking = await client.find(parent=fork.snapshot, order_by="reward", descending=True)
            for run in ranking:
                print(f"{run.metadata['reward']:.2f}  {run.metadata['candidate']}")
            winner = next(child for child in fork if child.id == ranking[0].vm)
            await client.snapshot(winner, "best", metadata=ranking[0].metadata, replace=True)
            print('The winner is kept as "best".')
        finally:
            await asyncio.gather(*(client.kill(vm) for vm in [parent, *fork]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tries four fixes in forks, and keeps the best.")
    parser.add_argument("image", help="the name of an image")
    asyncio.run(main(parser.parse_args().image))
