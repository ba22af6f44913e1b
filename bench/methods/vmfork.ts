import type { ForkOptions, Host, HostOptions, Snapshot, Vm } from 'vmfork';
import type { SavedState } from '#lib/store/index.js';
import { bootVm, probeOf } from '../guest.js';
import { type Lab, openHost } from '../lab.js';
import type { Method, Subject } from './method.js';

export async function vmforkMethod(
  lab: Lab,
  options: ForkOptions,
  hostOptions: HostOptions = {},
): Promise<Method> {
  const opened = await openHost(lab, hostOptions);
  return {
    boot: async (memoryMiB) =>
      subjectOf(opened.host, await bootVm(opened.host, lab.guest, memoryMiB), options),
    [Symbol.asyncDispose]: () => opened[Symbol.asyncDispose](),
  };
}

function subjectOf(host: Host, vm: Vm, options: ForkOptions): Subject {
  return {
    pid: vm.pid as number,
    probe: probeOf(vm),
    prepare: (count) => host.warm({ count }),
    async fork(count, started) {
      const announce = (child: Vm): void => started(subjectOf(host, child, options));
      host.on('start', announce);
      const fork = await vm.fork({ ...options, count }).finally(() => host.off('start', announce));
      return { pauseMs: fork.timings.pauseMs, drained: writtenBytes(fork.snapshot) };
    },
    [Symbol.asyncDispose]: () => vm.close(),
  };
}

async function writtenBytes(snapshot: Snapshot): Promise<number> {
  await snapshot.drained;
  const bytes = await (snapshot as unknown as { state: SavedState }).state.memory.waitUntilDrained();
  await snapshot.close();
  return bytes;
}
