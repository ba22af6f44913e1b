// Finds the pages that a start touches, by giving it layers that claim to lack all of them.
import { rm, writeFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { newId } from '../../base/ids.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { abortable } from '../../base/waiting.js';
import type { MemoryLayer } from '../../memory/index.js';
import { partialLayer, slotsFrom } from '../../memory/partial-layer.js';
import type { Scratch } from '../blobs/scratch.js';
import { privateFile } from '../file-system.js';
import type { SavedState } from '../saved-state.js';
import { maxStartPages } from './format.js';
import { type Stacks, stateOver } from './state-parts.js';

/** Starts the state, which is only lent. `whenQuiet` resolves once it touches nothing new. */
export type Rehearse = (
  state: SavedState,
  whenQuiet: () => Promise<void>,
  signal: AbortSignal,
) => Promise<unknown>;

const quietMs = 200;
const maxQuietRounds = 10;

/** Gives the slots of each layer, by its id, in the order of their first use. */
export async function recordTouches(
  state: SavedState,
  parts: Stacks<MemoryLayer>,
  scratch: Scratch,
  rehearse: Rehearse,
  signal: AbortSignal,
): Promise<Map<string, Uint32Array>> {
  const touched = new Map<string, Set<number>>();
  let pages = 0;
  const watch = async ({ id, slots: total, handle }: MemoryLayer): Promise<Handle<'layer'>> => {
    const path = scratch.newPath('presence');
    await writeFile(path, Buffer.alloc(total), { mode: privateFile });
    const presence = await native()
      .openFile(path, true)
      .finally(() => rm(path));
    const [real, seen] = [native().cloneLayer(handle), new Set<number>()];
    touched.set(id, seen);
    const fetch = async (first: number, count: number): Promise<void> => {
      const slots = slotsFrom(first, count);
      if (pages + count <= maxStartPages) {
        for (const slot of slots) seen.add(slot);
        pages += count;
      }
      await native().fetchSlots(real, first, count);
      await native().markPresent(presence, slots);
    };
    return partialLayer(real, presence, { fetch, close: () => native().release(real, presence) });
  };
  const whenQuiet = async (): Promise<void> => {
    for (let [round, before] = [0, -1]; round < maxQuietRounds && pages > before; round++) {
      before = pages;
      await abortable(sleep(quietMs), signal);
    }
  };
  const { vmstate, machine, origin, linked, files } = state;
  await using watched = await stateOver(
    { id: newId('snap'), vmstate, machine, origin, linked, files },
    parts,
    scratch,
    watch,
  );
  await rehearse(watched, whenQuiet, signal);
  return new Map(Array.from(touched, ([id, seen]) => [id, Uint32Array.from(seen)]));
}
