import { reporting } from '../../base/diagnostics.js';
import { type FlatError, hasCode, reviveError, VmforkError } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import type {
  BootOptions,
  Fork,
  ForkFacts,
  Host,
  MemoryMode,
  Metadata,
  NetworkOptions,
  OriginDifference,
  Strategy,
  Vm,
  VmIdentity,
} from '../../index.js';
import { checkSandboxSupport } from '../../sandbox/firecracker-version.js';
import { type MachineOptions, Sandbox } from '../../sandbox/index.js';
import { variantFor } from '../../sandbox/variants.js';
import { simulator } from '../../testing/index.js';
import { isSimulator } from '../context.js';
import type { HeldVm } from '../inventory.js';
import type { Call } from './call.js';

/** The command looks for Firecracker, since the holder has another shell's PATH. */
export interface Binary {
  path: string | undefined;
  whyMissing?: FlatError;
  /** Whether the user named it. */
  isChosen: boolean;
}

export interface ChildArgs {
  count?: number;
  name?: string;
  metadata?: Metadata;
  memory?: MemoryMode | 'auto';
  envs?: Record<string, string>;
  lifetimeMs?: number;
  network?: boolean | NetworkOptions;
}

export interface Started extends Partial<Omit<ForkFacts, 'snapshot'>> {
  vms: HeldVm[];
  snapshot?: string;
}

export async function boot(call: Call, args: { binary: Binary; options: BootOptions }): Promise<Started> {
  const { manager, signal } = call;
  const host = await hostFor(call, args.binary);
  using _names = await reserveNames(call, args.options);
  // So that the tree does not pass the simulator's timings off as Firecracker's.
  const metadata = {
    ...(isSimulator(host.firecracker.description) && { simulated: true }),
    ...args.options.metadata,
  };
  const vm = await host.boot({ ...args.options, metadata, signal });
  if (signal.aborted) await vm.close();
  throwIfAborted(signal);
  return { vms: [manager.describe(vm)] };
}

export async function restore(
  call: Call,
  args: ChildArgs & MachineOptions & { binary: Binary; from: string },
): Promise<Started> {
  const { count, memory, network, memoryMiB, vcpus } = args;
  const { signal } = call;
  using names = await reserveNames(call, args);
  const options = { count, memory, network, each: names.each, signal };
  const start = async (host: Host): Promise<Fork> => {
    await using image = await host.snapshots.get(args.from, { signal });
    await using variant = await variantFor(
      host,
      image,
      { memoryMiB, vcpus, hasNetwork: Boolean(network) },
      { signal },
    );
    const started = await host.restore(variant ?? image, options);
    try {
      if (started.children.some(Sandbox.isSandbox)) checkSandboxSupport(host.firecracker);
      return started;
    } catch (error) {
      await started.close();
      throw error;
    }
  };
  return adopt(call, await onItsBinary(call, args.binary, start), args);
}

export async function fork(
  call: Call,
  args: ChildArgs & { vm: string; strategy?: Strategy | 'auto' },
): Promise<Started> {
  const { count, memory, strategy, network } = args;
  const parent = await call.manager.find(args.vm, call.signal);
  checkSandboxOptions(parent, args);
  using names = await reserveNames(call, args, parent.name);
  return adopt(
    call,
    await parent.fork({ count, memory, strategy, network, each: names.each, signal: call.signal }),
    args,
  );
}

export async function wake(
  call: Call,
  args: Pick<ChildArgs, 'memory' | 'lifetimeMs'> & { binary: Binary; id: string },
): Promise<HeldVm> {
  const { manager, signal } = call;
  const { binary, id, memory, lifetimeMs } = args;
  const vm = await onItsBinary(call, binary, (host) => host.wake(id, { memory, signal }));
  try {
    checkSandboxOptions(vm, args);
    await manager.takeOn(vm, { lifetimeMs, signal });
  } catch (error) {
    await vm.suspend().catch(reporting(`suspending ${id}, which did not wake`));
    throw error;
  }
  return manager.describe(vm);
}

/** Keeps all of the children, or none. */
async function adopt(
  { manager, signal }: Call,
  started: Fork,
  { envs, lifetimeMs }: ChildArgs,
): Promise<Started> {
  await using family = started;
  const { children, parent, strategy, memory, fallback, timings, disks } = family;
  checkSandboxOptions(children[0] as Vm, { envs, lifetimeMs });
  const startedAt = performance.now();
  await Promise.all(children.map((child) => manager.takeOn(child, { envs, lifetimeMs, signal })));
  throwIfAborted(signal);
  const readyTimings = { ...timings, totalMs: timings.totalMs + performance.now() - startedAt };
  children[0]?.recordTimings({ ...family, timings: readyTimings });
  return {
    vms: children.map((child) => manager.describe(family.take(child))),
    ...{ parent, snapshot: family.snapshot.id, strategy, memory, fallback, disks },
    timings: readyTimings,
  };
}

function checkSandboxOptions(vm: Vm, { envs, lifetimeMs }: ChildArgs): void {
  if (Sandbox.isSandbox(vm) || (envs === undefined && lifetimeMs === undefined)) return;
  throw new TypeError('--env and --lifetime need a VM from an image of "vmfork build". Leave them out.');
}

async function hostFor({ manager }: Call, { path, whyMissing }: Binary): Promise<Host> {
  if (path === undefined) throw reviveError(whyMissing as FlatError);
  return manager.hostFor(path);
}

/** What the simulator saved runs nowhere else, so `--simulator` need not be said again. */
async function onItsBinary<Result>(
  call: Call,
  binary: Binary,
  start: (host: Host) => Promise<Result>,
): Promise<Result> {
  try {
    return await start(await hostFor(call, binary));
  } catch (error) {
    const { differences = [] } = error as { differences?: OriginDifference[] };
    const wasSimulated = differences.some(({ what, saved }) => what === 'firecracker' && isSimulator(saved));
    if (binary.isChosen || !(wasSimulated || binary.path === undefined)) throw error;
    return start(await call.manager.hostFor(simulator)).catch((second) => {
      throw hasCode(second, 'INCOMPATIBLE') && !wasSimulated ? error : second;
    });
  }
}

/** Commands find a VM by its name, so no two get the same. Several are numbered, from the first free number. */
async function reserveNames(
  { manager, signal }: Call,
  { name, count = 1, metadata }: Pick<ChildArgs, 'name' | 'count' | 'metadata'>,
  parentName?: string,
): Promise<Disposable & { each(index: number): VmIdentity }> {
  const stem = name ?? parentName;
  const listed = stem === undefined ? [] : await manager.list(signal);
  const taken = new Set([...[...listed, ...manager.running()].map((vm) => vm.name), ...manager.reserved]);
  const names: string[] = name !== undefined && count === 1 ? [name] : [];
  if (names.some((wanted) => taken.has(wanted))) {
    const message = `There is already a VM named ${JSON.stringify(name)}. Use another name, or kill that one.`;
    throw new VmforkError('ALREADY_EXISTS', message);
  }
  for (let number = 1; stem !== undefined && names.length < count; number++) {
    // A name has at most 255 characters, and grows with each generation.
    const next = `${[...stem].slice(-240).join('')}-${number}`;
    if (!taken.has(next)) names.push(next);
  }
  for (const chosen of names) manager.reserved.add(chosen);
  return {
    each: (index) => ({ name: names[index], metadata }),
    [Symbol.dispose]: () => {
      for (const chosen of names) manager.reserved.delete(chosen);
    },
  };
}
