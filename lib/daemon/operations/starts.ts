import { VmforkError } from '../../base/errors.js';
import { isSimulator } from '../../base/programs.js';
import { throwIfAborted } from '../../base/waiting.js';
import type { Fork, Host, Snapshot, Vm } from '../../index.js';
import { Sandbox, type SandboxFanOutOptions } from '../../sandbox/index.js';
import type { ArgsOf, ResultOf } from '../api/schemas.js';
import { numbered, stemOf } from '../numbering.js';
import { changed, type Terms } from '../terms.js';
import { checkSandboxOptions } from '../vm-manager.js';
import type { Call, Operations } from './call.js';

type FanOut = Omit<ArgsOf<'fork'>, 'vm' | 'strategy'>;

export const starts: Operations<'boot' | 'restore' | 'fork'> = {
  async boot(call, options) {
    const { manager, signal } = call;
    const host = await manager.hosts.for(call.binary);
    using _names = await reserveNames(call, options);
    // So that the tree does not pass the simulator's timings off as Firecracker's.
    const metadata = {
      ...(isSimulator(host.firecracker.description) && { simulated: true }),
      ...options.metadata,
    };
    const vm = await host.boot({ ...options, metadata, signal });
    if (signal.aborted) await vm.close();
    throwIfAborted(signal);
    return { vms: [manager.describe(vm)] };
  },

  async restore(call, { from, memoryMiB, vcpus, ...args }) {
    const { manager, signal } = call;
    changed({}, args);
    using names = await reserveNames(call, args);
    const start = (host: Host, snapshot: Snapshot): Promise<Fork<Vm | Sandbox>> => {
      const isSandbox = Sandbox.isSandbox(snapshot);
      checkSandboxOptions(isSandbox, { memoryMiB, vcpus });
      const options = toOptions(call, args, names.list, isSandbox);
      return isSandbox
        ? Sandbox.restore(host, snapshot, { ...options, memoryMiB, vcpus })
        : host.restore(snapshot, options);
    };
    const checkpoint = manager.checkpoints.get(from);
    const family = checkpoint
      ? await start(checkpoint.host, checkpoint.snapshot)
      : await manager.hosts.forStored(call.binary, async (host) => {
          await using snapshot = await host.snapshots.get(from, { signal });
          return await start(host, snapshot);
        });
    return adopt(call, family, changed({}, args));
  },

  async fork(call, { vm, strategy, ...args }) {
    const { manager, signal } = call;
    const parent = await manager.find(vm, signal);
    const inherited = manager.terms.get(parent.id);
    changed(inherited, args);
    using names = await reserveNames(call, args, parent.name);
    const options = toOptions(call, args, names.list, Sandbox.isSandbox(parent));
    return adopt(
      call,
      await manager.driverOf(parent).fork({ ...options, strategy }),
      changed(inherited, args),
    );
  },
};

export function countOf({ count, children }: Pick<FanOut, 'count' | 'children'>): number {
  if (!children || count === undefined || count === children.length) return count ?? children?.length ?? 1;
  throw new RangeError(`count is ${count}, but children has ${children.length} entries. Leave count out.`);
}

function toOptions(
  { signal }: Call,
  args: FanOut,
  names: readonly (string | undefined)[],
  isSandbox: boolean,
): SandboxFanOutOptions {
  const { children = [], metadata, memory, network, limits, envs, lifetimeMs } = args;
  checkSandboxOptions(isSandbox, { envs: envs ?? children.find((child) => child.envs), lifetimeMs });
  const each = (index: number): object => {
    const own = children[index];
    return {
      ...own,
      name: names[index],
      metadata: own?.metadata ? { ...metadata, ...own.metadata } : metadata,
    };
  };
  return {
    count: countOf(args),
    each,
    memory,
    network,
    limits,
    signal,
    ...(isSandbox && { envs, lifetimeMs }),
  };
}

/** Keeps all of the children, or none. */
async function adopt(
  { manager, signal }: Call,
  started: Fork<Vm | Sandbox>,
  terms: Terms,
): Promise<ResultOf<'fork'>> {
  await using family = started;
  throwIfAborted(signal);
  const { children, parent, strategy, memory, fallback, timings, disks } = family;
  return {
    vms: children.map((child) => manager.describe(manager.adopt(family.take(child), terms))),
    ...{ parent, snapshot: family.snapshot.id, strategy, memory, fallback },
    timings: { ...timings },
    disks: disks.map((disk) => ({ ...disk })),
  };
}

/** Clients find a VM by its name, so no two get the same. Several are numbered, from the first free number. */
async function reserveNames(
  { manager, signal }: Call,
  args: Pick<FanOut, 'name' | 'count' | 'children'>,
  parentName?: string,
): Promise<Disposable & { list: (string | undefined)[] }> {
  const [count, stem] = [countOf(args), args.name ?? parentName];
  const given = Array.from(
    { length: count },
    (_, index) => args.children?.[index]?.name ?? (count === 1 ? args.name : undefined),
  );
  if (stem === undefined && !given.some(Boolean)) return { list: given, [Symbol.dispose]: () => undefined };

  await manager.flush();
  const { store, reserved } = manager;
  const stored = [
    ...(await store.lineage.find({ running: true }, { signal })),
    ...(await store.listSuspended({ signal })),
  ];
  const taken = new Set([...[...stored, ...manager.running()].map(({ name }) => name), ...reserved]);
  for (const wanted of given.filter(Boolean)) {
    if (taken.has(wanted)) {
      throw new VmforkError(
        'ALREADY_EXISTS',
        `There is already a VM named ${JSON.stringify(wanted)}. Use another name, or kill that one.`,
      );
    }
    taken.add(wanted);
  }
  const list = stem ? numbered(given, stemOf(stem), taken) : given;
  const chosen = list.filter((name) => name !== undefined);
  for (const name of chosen) reserved.add(name);
  return {
    list,
    [Symbol.dispose]: () => {
      for (const name of chosen) reserved.delete(name);
    },
  };
}
