import { asTheyFinish } from '../../base/as-they-finish.js';
import { reportTiming } from '../../base/diagnostics.js';
import { abortable, barrier } from '../../base/waiting.js';
import { CpuShield } from '../../firecracker/cpu-shield.js';
import type { Snapshot } from '../../store/index.js';
import type { Reservation } from '../admission.js';
import type { Capture } from '../capture/capture.js';
import type { ForkFacts } from '../fork.js';
import type { ChildOptions } from '../options.js';
import type { Run } from '../run.js';
import type { Supervisor } from '../supervisor.js';
import { openRestorer } from './imported.js';
import type { LaunchOptions } from './memory-choice.js';
import type { Restorer } from './restorer.js';

interface Closable {
  close(): Promise<void>;
}

export interface FanOut<Child> {
  /** What the children start from: a capture of a parent, or else a snapshot alone. */
  from: Partial<Capture> & { snapshot: Snapshot };
  parent?: { id: string; run: Run };
  identities: readonly ChildOptions[];
  options: LaunchOptions;
  /** Makes a child of a run, which may still be parked. */
  adopt(run: Run, identity: ChildOptions): Child;
}

type Outcome<Child> = { index: number } & PromiseSettledResult<Child>;

/** Starts every child, or none. */
export async function startAll<Child extends Closable>(
  supervisor: Supervisor,
  plan: FanOut<Child>,
  { reservation, calledAt }: { reservation: Reservation; calledAt: number },
): Promise<{ facts: ForkFacts; children: Child[] }> {
  const { snapshot, strategy, disks = [] } = plan.from;
  await using restorer = await openFor(supervisor, plan);
  const children: Child[] = [];
  let firstChildMs = 0;
  try {
    for await (const result of startChildren(supervisor, restorer, plan, reservation)) {
      if (result.status === 'rejected') throw result.reason;
      children[result.index] = result.value;
      firstChildMs ||= performance.now() - calledAt;
    }
  } catch (error) {
    await Promise.all(children.map((child) => child.close()));
    throw error;
  }
  const totalMs = performance.now() - calledAt;
  const timings = { prepareMs: 0, pauseMs: 0, captureMs: 0, ...plan.from.timings, firstChildMs, totalMs };
  const { memory } = restorer.choice;
  const fallback =
    [...new Set([plan.from.fallback, restorer.choice.fallback])].filter(Boolean).join(' ') || undefined;
  if (plan.parent) supervisor.store.amend(snapshot.id, { timings });
  reportTiming({ name: 'fork', id: snapshot.id, timings });
  return {
    facts: { parent: plan.parent?.id, snapshot, strategy, memory, fallback, timings, disks },
    children,
  };
}

/** Gives each child as it starts or fails. Those that were given belong to the caller. */
export async function* startEach<Child extends Closable>(
  supervisor: Supervisor,
  plan: FanOut<Child>,
): AsyncGenerator<Outcome<Child>, void> {
  await using restorer = await openFor(supervisor, plan);
  yield* startChildren(supervisor, restorer, plan);
}

/** A snapshot is restored again and again, and so is a parent that has been captured before. */
function openFor(
  supervisor: Supervisor,
  { from, parent, identities, options }: FanOut<unknown>,
): Promise<Restorer> {
  const hasRelatives = !parent || parent.run.captures > 1;
  return openRestorer(supervisor, from.snapshot.state, options, {
    siblings: identities.length,
    hasRelatives,
  });
}

/** Children that share a reservation start together. */
function startChildren<Child extends Closable>(
  supervisor: Supervisor,
  restorer: Restorer,
  { parent, identities, options, adopt }: FanOut<Child>,
  reservation?: Reservation,
): AsyncGenerator<Outcome<Child>, void> {
  // Nobody gets a child before the last has started, and a busy one would only hold up the other loads.
  const parked = reservation !== undefined && identities.length > 1;
  const learnt = parent?.run.namespace?.learnt();
  const allLoaded = barrier(identities.length);
  const startOne = async (
    identity: ChildOptions,
    signal: AbortSignal,
    shield?: CpuShield,
  ): Promise<Child> => {
    const run = await restorer.start(signal, { parked, shield, reservation, environment: identity, learnt });
    const child = adopt(run, identity);
    if (parked)
      await supervisor.calls
        .run(signal, (stop) =>
          abortable(
            allLoaded().then(() => run.resume()),
            stop,
          ),
        )
        .catch(async (error) => {
          // A listener for `start` may have killed it.
          if (run.intent && !supervisor.calls.isClosed) return;
          const exit = await run.end('killed');
          await child.close();
          throw exit.error ?? error;
        });
    return child;
  };
  return asTheyFinish<Outcome<Child>>(
    async (add, signal) => {
      const busyParent = parent?.run.state === 'running' ? parent.run.vmm : undefined;
      const shield = CpuShield.around(busyParent, supervisor.shieldParents);
      const outcomes = identities.map((identity, index) =>
        startOne(identity, signal, shield).then(
          (value): Outcome<Child> => ({ index, status: 'fulfilled', value }),
          (reason): Outcome<Child> => ({ index, status: 'rejected', reason }),
        ),
      );
      outcomes.forEach(add);
      await Promise.all(outcomes);
      shield?.lowerSoon();
    },
    (result) => result.status === 'fulfilled' && result.value.close(),
    options.signal,
  );
}
