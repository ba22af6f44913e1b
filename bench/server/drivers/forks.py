"""forks.py COUNT: for each line of its input, forks through the gateway and prints the milliseconds."""

import sys
import time

import vmfork


def main(count: int) -> None:
    with vmfork.Client() as client:
        parent = client.create("image")
        for _ in sys.stdin:
            start = time.perf_counter()
            fork = client.fork(parent, count)
            elapsed = time.perf_counter() - start
            running = sum(client.kill(child) for child in fork)
            if running != count:
                raise RuntimeError(f"Only {running} of {count} children were running.")
            print(1000 * elapsed)
        client.kill(parent)


if __name__ == "__main__":
    main(int(sys.argv[1]))
