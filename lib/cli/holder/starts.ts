import { hasCode, VmforkError } from '../../base/errors.js';
import { ignore, throwIfAborted } from '../../base/waiting.js';
import type {
  BootOptions,
  Fork,
  ForkFacts,
  Host,
  MemoryMode,
  Metadata,
  OriginDifference,
  Strategy,
  Vm,
  VmIdentity,
} from '../../index.js';
import { Sandbox } from '../../sandbox/index.js';
import { type Failure, fromFailure } from '../failures.js';
import type { Call } from './call.js';
import type { HeldVm } from './fleet.js';

/** The command looks for Firecracker, since the holder has another shell's PATH. */
export interface Binary {
  path: string | undefined;
  whyMissing?: Failure;
  /** Whether the user named it. */
  isChosen: boolean;
}

export interface Brood {
  count?: number;
  name?: string;
  metadata?: Metadata;
  memory?: MemoryMode | 'auto';
  envs?: Record<string, string>;
  lifetimeMs?: number;
}

export interface Started extends Partial<Omit<ForkFacts, 'snapshot'>> {
  vms: HeldVm[];
  snapshot?: string;
}

export async function boot(call: Call, args: { binary: Binary; options: BootOptions }): Promise<Started> {
  const { fleet, signal } = call;
  const host = await hostFor(call, args.binary);
  using _names = await reserveNames(call, args.options);
  // So that the tree does not pass the simulator's timings off as Firecracker's.
  const metadata = { ...(host === fleet.store && { simulated: true }), ...args.options.metadata };
  const vm = await host.boot({ ...args.options, metadata, signal });
  if (signal.aborted) await vm.close();
  throwIfAborted(signal);
  return { vms: [fleet.describe(vm)] };
}

export async function restore(call: Call, args: Brood & { binary: Binary; from: string }): Promise<Started> {
  const { count, memory } = args;
  using names = await reserveNames(call, args);
  const options = { count, memory, each: names.each, signal: call.signal };
  return adopt(call, await onItsBinary(call, args.binary, (host) => host.restore(args.from, options)), args);
}

export async function fork(
  call: Call,
  args: Brood & { vm: string; strategy?: Strategy | 'auto' },
): Promise<Started> {
  const { count, memory, strategy } = args;
  const parent = await call.fleet.find(args.vm);
  checkSandboxOptions(parent, args);
  using names = await reserveNames(call, args, parent.name);
  return adopt(
    call,
    await parent.fork({ count, memory, strategy, each: names.each, signal: call.signal }),
    args,
  );
}

export async function wake(
  call: Call,
  args: Pick<Brood, 'memory' | 'lifetimeMs'> & { binary: Binary; id: string },
): Promise<HeldVm> {
  const { fleet, signal } = call;
  const { binary, id, memory, lifetimeMs } = args;
  const vm = await onItsBinary(call, binary, (host) => host.wake(id, { memory, signal }));
  try {
    checkSandboxOptions(vm, args);
    await fleet.takeOn(vm, { lifetimeMs, signal });
  } catch (error) {
    await vm.suspend().catch(ignore);
    throw error;
  }
  return fleet.describe(vm);
}

/** Keeps all of the children, or none. */
async function adopt({ fleet, signal }: Call, started: Fork, { envs, lifetimeMs }: Brood): Promise<Started> {
  await using family = started;
  const { children, parent, strategy, memory, fallback, timings, disks } = family;
  checkSandboxOptions(children[0] as Vm, { envs, lifetimeMs });
  const startedAt = performance.now();
  await Promise.all(children.map((child) => fleet.takeOn(child, { envs, lifetimeMs, signal })));
  throwIfAborted(signal);
  return {
    vms: children.map((child) => fleet.describe(family.take(child))),
    ...{ parent, snapshot: family.snapshot.id, strategy, memory, fallback, disks },
    timings: { ...timings, totalMs: timings.totalMs + performance.now() - startedAt },
  };
}

function checkSandboxOptions(vm: Vm, { envs, lifetimeMs }: Brood): void {
  if (Sandbox.isSandbox(vm) || (envs === undefined && lifetimeMs === undefined)) return;
  throw new TypeError('--env and --lifetime need a VM from an image of "vmfork build". Leave them out.');
}

async function hostFor({ fleet }: Call, { path, whyMissing }: Binary): Promise<Host> {
  if (path === undefined) throw fromFailure(whyMissing as Failure);
  return fleet.hostFor(path);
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
    const wasSimulated = differences.some(
      ({ what, saved }) => what === 'firecracker' && /simulat/i.test(saved),
    );
    if (binary.isChosen || !(wasSimulated || binary.path === undefined)) throw error;
    return start(call.fleet.store).catch((second) => {
      throw hasCode(second, 'INCOMPATIBLE') && !wasSimulated ? error : second;
    });
  }
}

/** Commands find a VM by its name, so no two get the same. Several are numbered, from the first free number. */
async function reserveNames(
  { fleet }: Call,
  { name, count = 1, metadata }: Pick<Brood, 'name' | 'count' | 'metadata'>,
  parentName?: string,
): Promise<Disposable & { each(index: number): VmIdentity }> {
  const stem = name ?? parentName;
  const listed = stem === undefined ? [] : await fleet.list();
  const taken = new Set([...[...listed, ...fleet.running()].map((vm) => vm.name), ...fleet.reserved]);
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
  for (const chosen of names) fleet.reserved.add(chosen);
  return {
    each: (index) => ({ name: names[index], metadata }),
    [Symbol.dispose]: () => {
      for (const chosen of names) fleet.reserved.delete(chosen);
    },
  };
}
