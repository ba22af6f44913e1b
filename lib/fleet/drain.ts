import { reporting } from '../base/diagnostics.js';
import { unless, type VmforkError } from '../base/errors.js';
import { Semaphore } from '../base/waiting.js';
import type { Call } from '../daemon/operations/call.js';
import type { DrainReport } from './calls.js';
import type { OwnedParts } from './owned-operations.js';
import { setState } from './tables/hosts.js';
import { getSandbox } from './tables/sandboxes.js';

const movesAtOnce = 8;

/** Has this host take no more sandboxes, and moves those that it has through the bucket to other hosts. */
export async function drain(
  { db, membership, owner, placement }: OwnedParts,
  call: Call,
): Promise<DrainReport> {
  membership.checkDatabase();
  // No claim commits after this, and the owner lists those that came before.
  await setState(db, membership.id, 'draining');
  const outcome: DrainReport = { moved: [], paused: [], failed: [] };
  const move = async (id: string): Promise<void> => {
    try {
      await owner.pause(id, true);
    } catch (error) {
      if (owner.has(id)) outcome.failed.push({ id, message: (error as VmforkError).message });
      return;
    }
    const wake = async (): Promise<boolean> => {
      const row = await getSandbox(db, id);
      if (row?.state !== 'paused') return true;
      return Boolean(row.facts.interrupted && (await placement.wake(call, row, {}).then(() => true)));
    };
    const runs = await wake()
      .catch(unless('RESOURCE_LIMIT', 'INCOMPATIBLE'))
      .catch(reporting(`waking ${id} elsewhere`));
    outcome[runs ? 'moved' : 'paused'].push(id);
  };
  const turns = new Semaphore(movesAtOnce);
  await Promise.all(owner.ids().map((id) => turns.run(() => move(id), call.signal)));
  return outcome;
}
