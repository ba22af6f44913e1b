import { setTimeout as sleep } from 'node:timers/promises';
import type { ForkOptions, Host, HostOptions, Snapshot, Vm } from 'vmfork';
import type { SavedState } from '#lib/store/index.js';
import { bootVm, probeOf } from '../guest.js';
import { type Lab, openDefaultHost, scratch } from '../lab.js';
import type { Method, Subject } from './method.js';

const defaultPool = 16;
const poolPatienceMs = 10_000;

/** As users have it: a store on a disk, a pool that fills by itself, and the ordinary call. */
export async function vmforkMethod(
  lab: Lab,
  options: ForkOptions = {},
  hostOptions: HostOptions = {},
): Promise<Method> {
  const [opened, disks] = [
    await openDefaultHost(lab, { ...hostOptions, dir: lab.diskDir }),
    await scratch(lab.diskDir),
  ];
  return {
    async boot(memoryMiB, makeDisk) {
      const drives = makeDisk ? [{ path: await makeDisk(disks.path), copy: true }] : [];
      return subjectOf(opened.host, await bootVm(opened.host, lab.guest, memoryMiB, drives), options, 0);
    },
    async [Symbol.asyncDispose]() {
      await opened[Symbol.asyncDispose]();
      await disks[Symbol.asyncDispose]();
    },
  };
}

function subjectOf(host: Host, vm: Vm, options: ForkOptions, bytesBelow: number | Promise<number>): Subject {
  let imageBytes = bytesBelow;
  return {
    pid: vm.pid as number,
    probe: probeOf(vm),
    prepare: (count) => poolHolds(host, Math.min(count, defaultPool)),
    provide: async () => {},
    async fork(count) {
      const fork = await vm.fork({ ...options, count });
      const drained = Promise.all([imageBytes, layerBytes(fork.snapshot)]).then(
        ([below, own]) => below + own,
      );
      imageBytes = drained;
      const children = fork.children.map((child) => subjectOf(host, child, options, drained));
      return { children, pauseMs: fork.timings.pauseMs, freeMs: 0, drained };
    },
    [Symbol.asyncDispose]: () => vm.close(),
  };
}

/** It only watches, since users call no `warm`. */
async function poolHolds(host: Host, count: number): Promise<void> {
  const deadline = performance.now() + poolPatienceMs;
  while ((await host.stats()).pool.idle < count && performance.now() < deadline) await sleep(20);
}

async function layerBytes(snapshot: Snapshot): Promise<number> {
  await snapshot.drained;
  const bytes = await (snapshot as unknown as { state: SavedState }).state.memory.waitUntilDrained();
  await snapshot.close();
  return bytes;
}
