import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { expect } from 'vitest';
import type { Host, Vm } from 'vmfork';
import { eventually, hostWithVm, onEachBench, probe, testUnless } from '../vm/setup.js';

const oneCpu = availableParallelism() < 2 && 'this process has one CPU';

function cpusOf(statusPath: string): bigint {
  const mask = /^Cpus_allowed:\s*(\S+)/m.exec(readFileSync(statusPath, 'utf8'))[1];
  return BigInt(`0x${mask.replaceAll(',', '')}`);
}

const allCpus = cpusOf('/proc/self/status');

/** The different sets of CPUs that its threads have. */
function cpuSetsOf({ pid }: Vm): bigint[] {
  return [...new Set(readdirSync(`/proc/${pid}/task`).map((id) => cpusOf(`/proc/${pid}/task/${id}/status`)))];
}

function expectFreed(...vms: Vm[]) {
  return eventually(() => expect(vms.map(cpuSetsOf)).toEqual(vms.map(() => [allCpus])));
}

/** Forks, and gives the CPUs of parent and child at the moment that the child started. */
async function forkAndLook(host: Host, parent: Vm) {
  let seen: { parent: bigint[]; child: bigint[] };
  host.once('start', (child) => {
    seen = { parent: cpuSetsOf(parent), child: cpuSetsOf(child) };
  });
  const fork = await parent.fork();
  return { fork, ...seen };
}

async function busyParent(binary: string, hostOptions = {}) {
  const { host, vm } = await hostWithVm(binary, {}, hostOptions);
  await probe(vm).startWriter({ offsetMiB: 1, mib: 1 });
  return { host, vm };
}

onEachBench((binary) => {
  testUnless(
    oneCpu,
    "a child starts away from a busy parent's CPU, and both then get all CPUs back",
    async () => {
      const { host, vm } = await busyParent(binary);
      // On a loaded machine the parent can get so little time that it passes for idle.
      let look = await forkAndLook(host, vm);
      for (let tries = 0; tries < 100 && [...look.parent, ...look.child].includes(allCpus); tries++) {
        await look.fork.close();
        await expectFreed(vm);
        look = await forkAndLook(host, vm);
      }
      expect([look.parent.length, look.child.length]).toEqual([1, 1]);
      expect(look.parent[0] & look.child[0]).toBe(0n);
      expect(look.parent[0] | look.child[0]).toBe(allCpus);
      await expectFreed(vm, ...look.fork.children);
    },
  );

  for (const [shieldParents, letIn] of [
    [true, 2],
    ['strict', 0],
  ]) {
    testUnless(
      oneCpu,
      `with ${shieldParents}, the parent's CPU takes ${letIn} of two children for each CPU`,
      async () => {
        const count = 2 * availableParallelism();
        const { host, vm } = await busyParent(binary, { shieldParents });
        let seen: { isUp: boolean; isFree: boolean }[];
        host.on('start', (child) => {
          const isFree = cpuSetsOf(child).includes(allCpus);
          seen.push({ isFree, isUp: !cpuSetsOf(vm).includes(allCpus) });
        });
        for (let tries = 0; tries < 100 && !seen?.every(({ isUp }) => isUp); tries++) {
          seen = [];
          await using fork = await vm.fork({ count });
          await expectFreed(vm, ...fork.children);
        }
        expect(seen.filter(({ isFree }) => isFree)).toHaveLength(letIn);
      },
    );
  }

  testUnless(oneCpu, 'overlapping and failed forks leave nobody confined', async () => {
    const { host, vm } = await busyParent(binary);
    const stop = new AbortController();
    host.once('start', () => stop.abort());
    await expect(vm.fork({ count: 12, signal: stop.signal })).rejects.toMatchObject({ code: 'ABORTED' });
    const [first] = await Promise.all([vm.fork({ count: 2 }), vm.fork({ count: 2 })]);
    await first.children[0].fork();
    await expectFreed(...host.vms.list());
    expect(host.vms.list()).toHaveLength(6);
  });

  testUnless(
    oneCpu,
    'a parent whose CPUs the user chose keeps them, and its child is not confined',
    async () => {
      const { host, vm } = await busyParent(binary);
      const lowest = allCpus & -allCpus;
      execFileSync('taskset', ['--all-tasks', '--pid', lowest.toString(16), `${vm.pid}`]);
      expect(await forkAndLook(host, vm)).toMatchObject({ parent: [lowest], child: [allCpus] });
      await (await vm.checkpoint()).drained;
      expect(cpuSetsOf(vm)).toEqual([lowest]);
    },
  );

  testUnless(oneCpu, 'shieldParents: false confines nobody', async () => {
    const { host, vm } = await busyParent(binary, { shieldParents: false });
    expect(await forkAndLook(host, vm)).toMatchObject({ parent: [allCpus], child: [allCpus] });
  });
});
