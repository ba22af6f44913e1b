import type { SavedState } from '../../store/index.js';
import type { Supervisor } from '../supervisor.js';
import { openRestorer } from './imported.js';

/** Runs a state with its network closed, as no VM: it has no id, events or lineage. */
export async function runBriefly(
  supervisor: Supervisor,
  state: SavedState,
  until: () => Promise<void>,
  signal: AbortSignal,
): Promise<void> {
  await using restorer = await openRestorer(supervisor, state, { memory: 'lazy', signal });
  const run = await restorer.start(signal, { environment: { network: false } });
  await until().finally(() => run.end('killed'));
}
