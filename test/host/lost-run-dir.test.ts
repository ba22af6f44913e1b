// systemd's RemoveIPC empties a user's part of /dev/shm at a logout, under whatever runs.
import { once } from 'node:events';
import { closeSync, openSync, readdirSync, rmSync } from 'node:fs';
import { connect } from 'node:net';
import { basename, dirname, join } from 'node:path';
import { expect, test, vi } from 'vitest';
import type { HostOptions } from 'vmfork';
import { boot, childOf, expectSeeds, hostWithVm, onEachBench, scratchDir, write } from '../vm/setup.js';
import { underJailer } from './jailed.js';

/** It goes through the open directory, since a jail's path is too long for a socket address. */
async function expectListening(path: string): Promise<void> {
  const dir = openSync(dirname(path), 'r');
  const socket = connect(`/proc/self/fd/${dir}/${basename(path)}`);
  await once(socket, 'connect').finally(() => closeSync(dir));
  socket.destroy();
}

function declare(binary: string, hostOptions: HostOptions): void {
  async function setUp(memory: string, pool: number) {
    const base = scratchDir();
    vi.stubEnv('VMFORK_RUN_DIR', base);
    const opening = hostWithVm(binary, { vsock: true }, { ...hostOptions, pool });
    const { host, vm: booted } = await opening.finally(() => vi.unstubAllEnvs());
    const vm = await childOf(booted, { memory });
    await write(vm, 2, 1);
    const lose = async () => {
      await host.warm({ like: vm });
      const names = readdirSync(base);
      expect(names).not.toEqual([]);
      for (const name of names) rmSync(join(base, name), { recursive: true, maxRetries: 5 });
    };
    return { host, vm, lose };
  }

  test.each([
    ['lazy', 0],
    ['lazy', 2],
    ['mapped', 2],
  ])('a VM in %s memory is saved and others start, with a pool of %i', async (memory, pool) => {
    const { host, vm, lose } = await setUp(memory, pool);
    await lose();
    await expectSeeds(await childOf(vm, { memory }), 1, 2);
    await write(vm, 3, 2);
    await (await vm.snapshot({ name: 'saved' })).close();
    await lose();
    await expectSeeds(await boot(host), 0);
    await expectSeeds((await host.restore('saved', { memory })).children[0], 1, 2, 3);
    await write(vm, 4, 3);
    await vm.suspend();
    await expectSeeds(await host.wake(vm.id, { memory }), 1, 2, 3, 4);
  });

  test('vsockPath still connects, for an old VM and for one from the pool', async () => {
    const { vm, lose } = await setUp('lazy', 2);
    await expectListening(vm.vsockPath);
    await lose();
    await expectListening(vm.vsockPath);
    await expectListening((await childOf(vm)).vsockPath);
  });
}

onEachBench((binary) => declare(binary, {}));
underJailer((binary) => declare(binary, { jailer: true }));
