import { join } from 'node:path';
import { deferred, ignore } from '../base/waiting.js';
import { MemoryImage, type MemoryLayer } from '../memory/index.js';
import type { StoreContext } from './context.js';
import type { MergeCandidate, Restacking, Stack } from './database/stacks.js';
import { withDirectory } from './file-system.js';
import { layerFile } from './layout.js';
import { worthMerging } from './merge-policy.js';
import type { OpenStates } from './open-states.js';
import { describeStack, hasStack, openStack, withImage, withLayers } from './stacks.js';

type Outcome = 'merged' | 'declined' | 'overtaken';

/** Looking for work reads every stack, so it gets at most a tenth of the database's time. */
const restFactor = 9;
const maxOvertaken = 3;

/**
 * Merges layers that only one kept state and its descendants use. All of those switch to the merged layer
 * in one transaction that frees the old ones, so the store never grows by it.
 */
export class Compactor {
  readonly #context: StoreContext;
  readonly #states: OpenStates;
  #pass: Promise<number> | undefined;
  #step: { layers: Promise<readonly string[]>; done: Promise<void> } | undefined;
  #rest: NodeJS.Timeout | undefined;
  #isWanted = false;
  /** States whose layers were found to be tied up by others. Only gc looks at them again. */
  #declined: string[] = [];

  constructor(context: StoreContext, states: OpenStates) {
    this.#context = context;
    this.#states = states;
  }

  /** Starts a pass in the background, now or after the one in progress. */
  request(): void {
    this.#isWanted = true;
    if (!this.#pass && !this.#rest && !this.#context.activity.isClosed) void this.#startPass();
  }

  /** Gives the number of merges. */
  async compactNow(): Promise<number> {
    let merges = 0;
    while (this.#pass) merges += await this.#pass;
    this.#declined = [];
    return merges + (await this.#startPass());
  }

  /** A keep that got ahead would undo the merge, and a loop of keeps would then never let one finish. */
  async waitForMergeOf(layers: readonly string[]): Promise<void> {
    const step = this.#step;
    if (!step) return;
    const merging = new Set(await step.layers);
    if (layers.some((id) => merging.has(id))) await step.done;
  }

  async close(): Promise<void> {
    await this.#pass;
    clearTimeout(this.#rest);
  }

  #startPass(): Promise<number> {
    this.#isWanted = false;
    clearTimeout(this.#rest);
    this.#pass = this.#mergeAll().then(({ merges, searchMs }) => {
      this.#pass = undefined;
      this.#rest = setTimeout(() => {
        this.#rest = undefined;
        if (this.#isWanted) this.request();
      }, searchMs * restFactor).unref();
      return merges;
    });
    return this.#pass;
  }

  /** A failure, such as a full disk or a damaged layer, leaves every stack as it was. */
  async #mergeAll(): Promise<{ merges: number; searchMs: number }> {
    const skipped = [...this.#declined];
    let merges = 0;
    let overtaken = 0;
    for (;;) {
      const done = deferred();
      const searching = this.#context.database.callNow('findMergeCandidate', skipped).catch(ignore);
      this.#step = { layers: searching.then((found) => found?.candidate?.owned ?? []), done: done.promise };
      try {
        const { candidate, searchMs = 0 } = (await searching) ?? {};
        if (!candidate) return { merges, searchMs };
        const outcome = await this.#merge(candidate).catch(ignore);
        if (outcome === 'merged') merges++;
        if (outcome === 'declined') this.#declined = [...this.#declined.slice(-999), candidate.id];
        if (outcome !== 'overtaken' || ++overtaken > maxOvertaken) skipped.push(candidate.id);
      } finally {
        this.#step = undefined;
        done.resolve();
      }
    }
  }

  #merge(candidate: MergeCandidate): Promise<Outcome> {
    return withImage(this.#imageOf(candidate), async (image) => {
      const free = new Set(candidate.owned);
      const descendants: Stack[] = [];
      for (const user of candidate.users) {
        if (await this.#descendsFrom(user, candidate, image.size)) descendants.push(user);
        else for (const id of user.layers) free.delete(id);
      }
      const merged = await withLayers(image, async (layers) => {
        const chosen = worthMerging(layers.filter(({ id }) => free.has(id)));
        if (chosen.length > 0) await image.compact(chosen, { dir: this.#context.scratchDir });
        return chosen.map(({ id }) => id);
      });
      if (merged.length === 0) return 'declined';

      const affected = descendants.filter(({ layers }) => layers.some((id) => merged.includes(id)));
      return withLayers(image, (layers) => this.#commit(candidate, affected, merged, layers));
    });
  }

  #commit(ancestor: Stack, descendants: Stack[], merged: string[], layers: MemoryLayer[]): Promise<Outcome> {
    const { database, dir, scratchDir } = this.#context;
    return withDirectory(scratchDir, async (staging) => {
      const kept = (id: string): string => join(dir, layerFile(id));
      const old = new Set(ancestor.layers);
      for (const layer of layers) {
        if (!old.has(layer.id)) await layer.saveAs(join(staging, layer.id), { durable: true });
      }
      const base = layers.map(({ id }) => (old.has(id) ? kept(id) : join(staging, id)));
      const restackings: Restacking[] = [
        { id: ancestor.id, layers: ancestor.layers, next: describeStack(layers) },
      ];
      for (const descendant of descendants) {
        // Opening it leaves out the layers that are wholly hidden.
        const paths = [...base, ...ownLayers(descendant, ancestor).map(kept)];
        const opening = MemoryImage.open(paths, { layersOnly: true });
        restackings.push({
          ...descendant,
          next: await withImage(opening, (image) => withLayers(image, describeStack)),
        });
      }
      const { applied } = await database.callNow('restack', restackings, merged, staging);
      return applied ? 'merged' : 'overtaken';
    });
  }

  /** The image that is already open is preferred, so that VMs on it build on the merged layer too. */
  async #imageOf({ id, layers, memoryBytes }: MergeCandidate): Promise<MemoryImage> {
    const open = this.#states.peek(id)?.memory.clone();
    if (open && (await hasStack(open, layers))) return open;
    await open?.close();
    return openStack(this.#context.dir, layers, memoryBytes);
  }

  /**
   * Proves that `user` shows the same pages as its own layers over `ancestor` would: those of the ancestor's
   * layers that it lacks must be wholly hidden. The lineage cannot tell, since it may have been pruned.
   */
  #descendsFrom(user: Stack, ancestor: Stack, memoryBytes: number): Promise<boolean> {
    const combined = [...ancestor.layers, ...ownLayers(user, ancestor)];
    return withImage(openStack(this.#context.dir, combined, memoryBytes), (image) =>
      hasStack(image, user.layers),
    );
  }
}

function ownLayers(user: Stack, ancestor: Stack): string[] {
  const inherited = new Set(ancestor.layers);
  return user.layers.filter((id) => !inherited.has(id));
}
