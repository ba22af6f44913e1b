import { wrongType } from '../base/arguments.js';
import { Compactor } from './compactor.js';
import type { StoreContext } from './context.js';
import { FlatFiles } from './flat-files.js';
import { Keeper } from './keeper.js';
import { OpenStates } from './open-states.js';
import type { SavedState } from './saved-state.js';
import { Snapshot } from './snapshot.js';
import { Suspensions } from './suspensions.js';
import { checkName } from './values.js';

/** A snapshot's name, its id, or a handle. */
export type SnapshotReference = string | Snapshot;

/** The working parts of an open store, which its public faces share. */
export interface StoreParts extends StoreContext {
  states: OpenStates;
  flatFiles: FlatFiles;
  compactor: Compactor;
  keeper: Keeper;
  suspensions: Suspensions;
  /** A new reference. */
  acquire(snapshot: SnapshotReference, signal: AbortSignal): Promise<SavedState>;
  /** Takes over a handle's reference, and gives the repeatable way to release it. */
  hold(state: SavedState): () => Promise<void>;
  releaseHandles(): Promise<void>;
}

export function checkReference(snapshot: unknown): string {
  if (typeof snapshot === 'string') return checkName(snapshot, 'snapshot');
  if (snapshot instanceof Snapshot) return snapshot.id;
  throw wrongType('snapshot', 'a name, an id or a Snapshot', snapshot);
}

export async function assembleParts(context: StoreContext, cacheBytes: number): Promise<StoreParts> {
  const states = new OpenStates(context);
  const flatFiles = await FlatFiles.open(context, cacheBytes);
  const compactor = new Compactor(context, states);
  const keeper = new Keeper(context, states, flatFiles, compactor);
  const handles = new Set<() => Promise<void>>();
  return {
    ...context,
    states,
    flatFiles,
    compactor,
    keeper,
    suspensions: new Suspensions(context, states, keeper),
    async acquire(snapshot, signal) {
      if (snapshot instanceof Snapshot) return snapshot.state.clone();
      return (await states.find(checkReference(snapshot), signal)).state;
    },
    hold(state) {
      states.register(state);
      let held: SavedState | undefined = state;
      const release = async (): Promise<void> => {
        const releasing = held?.close();
        held = undefined;
        handles.delete(release);
        await releasing;
      };
      handles.add(release);
      return release;
    },
    async releaseHandles() {
      await Promise.all([...handles].map((release) => release()));
    },
  };
}
