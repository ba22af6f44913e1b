"""commands.py NODE MAIN [BASELINE...]: for a line "WAY N", runs N commands and prints the cost of one."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable

from e2b import Sandbox


def cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def main(command_line: list[str], baseline: list[str]) -> None:
    sandbox = Sandbox.create("image", timeout=3600)

    def through_sdk(script: str) -> str:
        return str(sandbox.commands.run(script).stdout)

    def through(words: list[str]) -> Callable[[str], str]:
        return lambda script: subprocess.check_output(
            [*words, "-c", script], stdin=subprocess.DEVNULL, text=True
        )

    ways: dict[str, tuple[Callable[[str], str], int]] = {
        "sdk": (through_sdk, resource.RUSAGE_SELF),
        "exec": (through([*command_line, "exec", sandbox.sandbox_id]), resource.RUSAGE_CHILDREN),
        "baseline": (through(baseline), resource.RUSAGE_CHILDREN),
    }
    for line in sys.stdin:
        way, count = line.split()
        run, who = ways[way]
        cpu, start = cpu_seconds(who), time.perf_counter()
        for index in range(int(count)):
            if (output := run(f"echo {index}")) != f"{index}\n":
                raise RuntimeError(f"echo {index} printed {output!r}.")
        scale = 1000 / int(count)
        elapsed = time.perf_counter() - start
        print(json.dumps({"cpuMs": scale * (cpu_seconds(who) - cpu), "elapsedMs": scale * elapsed}))
    sandbox.kill()


if __name__ == "__main__":
    main(sys.argv[1:3], sys.argv[3:])
