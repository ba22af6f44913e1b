import { closedError } from '../base/errors.js';
import type { Snapshot } from '../store/index.js';
import { type Captured, capture, type Manner } from './capture.js';
import type { Run } from './run.js';
import type { Services } from './services.js';

export interface Checkpoint extends Captured {
  /** Holds the state. */
  snapshot: Snapshot;
}

/** A capture for a user: it has a handle, and a place in the lineage. */
export async function takeCheckpoint(run: Run, services: Services, manner: Manner): Promise<Checkpoint> {
  const { store, closing } = services;
  const captured = await capture(run, services, manner);
  const { state, strategy, timings } = captured;
  if (closing.aborted) {
    await state.close();
    throw closedError('host');
  }
  const snapshot = store.snapshotOf(state);
  await state.close();
  store.record({
    id: state.id,
    kind: 'snapshot',
    parent: run.id,
    timings: { ...timings },
    details: { strategy },
  });
  return { ...captured, snapshot };
}
