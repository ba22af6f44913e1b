// The official Firecracker is linked against musl, whose texts for errors are not glibc's.
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import {
  boot,
  expectFailure,
  expectSeeds,
  hostWithVm,
  openHost,
  scratchDir,
  script,
  write,
} from '../vm/setup.js';

const proxy = fileURLToPath(new URL('./refusing-proxy.js', import.meta.url));

/** A simulator whose loads can be made to fail with any text. */
function refusingSimulator() {
  const fault = join(scratchDir(), 'fault');
  const binary = script(`for arg; do
      shift
      if [ "$last" = --api-sock ]; then
        setpriv --pdeathsig KILL '${process.execPath}' '${proxy}' "$arg" "$arg.real" '${fault}' >/dev/null 2>&1 &
        arg=$arg.real
      fi
      last=$arg
      set -- "$@" "$arg"
    done
    exec '${simulator}' "$@"`);
  return {
    binary,
    refuse: (text: string) =>
      writeFileSync(fault, `Load snapshot error: Failed to restore from snapshot: ${text}`),
    relent: () => rmSync(fault),
  };
}

test('a refusal is told by its number', async () => {
  const { binary, refuse } = refusingSimulator();
  const { vm } = await hostWithVm(binary);
  for (const [text, code] of [
    ['Out of memory (os error 12)', 'RESOURCE_LIMIT'],
    ['No file descriptors available (os error 24)', 'RESOURCE_LIMIT'],
    ['Too many open files in system (os error 23)', 'RESOURCE_LIMIT'],
    ['Quota exceeded (os error 122)', 'DISK_FULL'],
    ['Is a named type file (os error 120)', 'FIRECRACKER_API'],
  ]) {
    refuse(text);
    await expectFailure(vm.fork(), code);
  }
  await expectSeeds(vm, 1);
});

test.each(['Out of memory (os error 12)', 'No file descriptors available (os error 24)'])(
  '"%s" in the trial of a live fork is not remembered',
  async (text) => {
    const { binary, refuse, relent } = refusingSimulator();
    const host = await openHost(binary);
    refuse(text);
    await expectFailure(boot(host), 'RESOURCE_LIMIT');
    relent();
    const vm = await boot(host);
    await write(vm, 1);
    const fork = await vm.fork();
    expect([fork.strategy, fork.memory, fork.fallback]).toEqual(['live', 'lazy', undefined]);
    await expectSeeds(fork.children[0], 1);
  },
);
