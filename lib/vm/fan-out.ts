import { setMaxListeners } from 'node:events';
import { barrier, deferred, throwIfAborted } from '../base/waiting.js';
import { CpuShield } from '../firecracker/cpu-shield.js';
import type { Snapshot } from '../store/index.js';
import type { Captured } from './capture.js';
import { Fork } from './fork.js';
import { describeImported } from './imported.js';
import { Launcher, type LaunchOptions } from './launch.js';
import type { Services, VmIdentity } from './services.js';
import type { Vm } from './vm.js';

export type ChildResult<Child = Vm> =
  { index: number; status: 'fulfilled'; value: Child } | { index: number; status: 'rejected'; reason: Error };

/** What children start from. The fan-out takes the snapshot's handle over. */
export interface Source extends Partial<Omit<Captured, 'state'>> {
  snapshot: Snapshot;
  parent?: string;
  calledAt: number;
}

/** Starts every child, or none. */
export async function startAll(
  services: Services,
  source: Source,
  identities: readonly VmIdentity[],
  options: LaunchOptions,
): Promise<Fork> {
  const { snapshot, calledAt } = source;
  const children: Vm[] = [];
  let firstChildMs = 0;
  try {
    await using launcher = await openLauncher(services, snapshot, options);
    // Nobody gets a child before the last has started, and a busy one would only hold up the other loads.
    const plan = { running: source.running, together: identities.length > 1 };
    for await (const result of launchEach(services, launcher, plan, identities, options.signal)) {
      if (result.status === 'rejected') throw result.reason;
      children[result.index] = result.value;
      firstChildMs ||= performance.now() - calledAt;
    }
    const timings = {
      prepareMs: 0,
      pauseMs: 0,
      captureMs: 0,
      ...source.timings,
      firstChildMs,
      totalMs: performance.now() - calledAt,
    };
    const fallback =
      [...new Set([source.fallback, launcher.fallback])].filter(Boolean).join(' ') || undefined;
    const { parent, strategy, disks = [] } = source;
    const fork = new Fork(
      { parent, snapshot, strategy, memory: launcher.memory, fallback, timings, disks },
      children,
    );
    if (parent) services.store.amend(snapshot.id, { timings });
    services.emit('fork', fork);
    return fork;
  } catch (error) {
    await Promise.all([snapshot.close(), ...children.map((child) => child.close())]);
    throw error;
  }
}

/** Gives each child as it starts or fails. Those that were given belong to the caller. */
export async function* startEach(
  services: Services,
  source: Omit<Source, 'calledAt'>,
  identities: readonly VmIdentity[],
  options: LaunchOptions,
): AsyncGenerator<ChildResult, void> {
  await using snapshot = source.snapshot;
  await using launcher = await services.track(openLauncher(services, snapshot, options));
  yield* launchEach(services, launcher, source, identities, options.signal);
}

export async function openLauncher(
  services: Services,
  snapshot: Snapshot,
  options: LaunchOptions,
): Promise<Launcher> {
  const state = await describeImported(services, snapshot.state, options);
  try {
    return await Launcher.open(services, state, options);
  } finally {
    await state.close();
  }
}

async function* launchEach(
  services: Services,
  launcher: Launcher,
  { running, together = false }: Pick<Source, 'running'> & { together?: boolean },
  identities: readonly VmIdentity[],
  signal: AbortSignal | undefined,
): AsyncGenerator<ChildResult, void> {
  throwIfAborted(signal);
  const stop = new AbortController();
  setMaxListeners(0, stop.signal);
  const abort = (): void => stop.abort(signal?.reason);
  signal?.addEventListener('abort', abort);

  const shield = CpuShield.around(running, services.shieldParents);
  const allLoaded = barrier(identities.length);
  const startOne = async (identity: VmIdentity): Promise<Vm> => {
    const run = await launcher.launch(stop.signal, { shield, parked: together });
    if (together) run.unpark(allLoaded(), stop.signal);
    const vm = services.adopt(run, identity);
    await run.unparked?.catch(async (error) => {
      // A listener for `start` may have killed it.
      if (run.intent && !services.closing.aborted) return;
      await vm.close();
      throw (await vm.exited).error ?? error;
    });
    return vm;
  };
  const ready: ChildResult[] = [];
  let arrival = deferred();
  const launches = identities.map(async (identity, index) => {
    try {
      ready.push({ index, status: 'fulfilled', value: await startOne(identity) });
    } catch (reason) {
      ready.push({ index, status: 'rejected', reason: reason as Error });
    }
    arrival.resolve();
  });
  const launched = Promise.all(launches).then(() => shield?.lowerSoon());
  try {
    for (let given = 0; given < identities.length; given++) {
      if (ready.length === 0) {
        arrival = deferred();
        await arrival.promise;
      }
      throwIfAborted(signal);
      yield ready.shift() as ChildResult;
    }
  } finally {
    signal?.removeEventListener('abort', abort);
    stop.abort(null);
    await launched;
    await Promise.all(ready.map((result) => result.status === 'fulfilled' && result.value.close()));
  }
}
