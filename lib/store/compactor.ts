import { report, reporting } from '../base/diagnostics.js';
import { hasCode, unless } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { abortable, deferred, Semaphore, throwIfAborted, withTimeout } from '../base/waiting.js';
import type { MemoryImage } from '../memory/index.js';
import type { Blobs } from './blobs/blobs.js';
import { describeStack, hasStack, idsOf, layersOf } from './blobs/layers.js';
import type { Catalog } from './catalog/catalog.js';
import type { MergeCandidate, Restacking, Stack } from './catalog/records.js';
import { layerFile } from './layout.js';
import { worthMerging } from './merge-policy.js';
import type { OpenStates } from './open-states.js';

type Outcome = 'merged' | 'declined' | 'overtaken' | 'failed';

/** Looking for work reads every stack, so it gets at most a tenth of the database's time. */
const restFactor = 9;
const maxOvertaken = 3;
const maxDeclined = 1000;
/** The search may be queued behind a long query, which must not hold up a keep. */
const maxSearchWaitMs = 200;
const maxCloseWaitMs = 10_000;

/**
 * Merges layers that only one kept state and its descendants use. All of those switch to the merged layer
 * in one transaction that frees the old ones, so the store never grows by it.
 */
export class Compactor {
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #states: OpenStates;
  readonly #scope = new Scope('store');
  readonly #passes = new Semaphore(1);
  #step: { layers: Promise<readonly string[]>; done: Promise<void> } | undefined;
  /** Whether a pass in the background runs or rests. */
  #isBusy = false;
  #isWanted = false;
  #rest: NodeJS.Timeout | undefined;
  #searchMs = 0;
  #merges = 0;
  /** Stacks whose layers were found to be tied up by others. Only gc looks at them again. */
  #declined: string[] = [];

  constructor(catalog: Catalog, blobs: Blobs, states: OpenStates) {
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#states = states;
  }

  /** Starts a pass in the background, now or after the one in progress. */
  request(): void {
    this.#isWanted = this.#isBusy;
    if (this.#isBusy || this.#scope.isClosed) return;
    this.#isBusy = true;
    const pass = this.#pass(undefined).finally(() => {
      this.#rest = setTimeout(() => {
        this.#isBusy = false;
        if (this.#isWanted) this.request();
      }, this.#searchMs * restFactor).unref();
    });
    this.#scope.background('compacting', pass);
  }

  /** Gives the number of merges, with those of a pass in progress. */
  async compactNow(signal: AbortSignal): Promise<number> {
    const before = this.#merges;
    await this.#pass(signal, { isThorough: true });
    return this.#merges - before;
  }

  /**
   * A keep that got ahead would undo the merge, and a loop of keeps would then never let one finish.
   * Gives whether there was such a merge.
   */
  async waitForMergeOf(layers: readonly string[], signal: AbortSignal | undefined): Promise<boolean> {
    const step = this.#step;
    if (!step) return false;
    const found = withTimeout(step.layers, maxSearchWaitMs, () => 'The search for layers goes on.');
    const merging = new Set(await abortable(found.catch(unless('TIMEOUT')), signal));
    if (!layers.some((id) => merging.has(id))) return false;
    await abortable(step.done, signal);
    return true;
  }

  /** Gives a pass some time, since a command that deletes a snapshot closes the store at once. */
  async close(): Promise<void> {
    const describe = (): string => 'A compaction was given up when the store closed. gc() resumes it.';
    await withTimeout(this.#scope.idle(), maxCloseWaitMs, describe).catch(reporting('compacting'));
    await this.#scope.close();
    clearTimeout(this.#rest);
  }

  #pass(callerSignal: AbortSignal | undefined, { isThorough = false } = {}): Promise<void> {
    return this.#scope.run(callerSignal, (signal) =>
      this.#passes.run(() => {
        if (isThorough) this.#declined = [];
        return this.#mergeAll(signal);
      }, signal),
    );
  }

  async #mergeAll(signal: AbortSignal): Promise<void> {
    const skipped = [...this.#declined];
    for (let overtaken = 0; ; ) {
      const [layers, done] = [deferred<readonly string[]>(), deferred()];
      this.#step = { layers: layers.promise, done: done.promise };
      try {
        const { candidate, searchMs } = await this.#catalog.findMergeCandidate(skipped, signal);
        this.#searchMs = searchMs;
        if (!candidate) return;
        layers.resolve(candidate.owned);
        const outcome = await this.#tryMerge(candidate, signal);
        if (outcome === 'merged') this.#merges++;
        if (outcome === 'declined') this.#declined = [...this.#declined, candidate.key].slice(-maxDeclined);
        if (outcome !== 'overtaken' || ++overtaken > maxOvertaken) skipped.push(candidate.key);
      } finally {
        this.#step = undefined;
        layers.resolve([]);
        done.resolve();
      }
    }
  }

  /** A failure, such as a full disk or a damaged layer, leaves every stack as it was. */
  async #tryMerge(candidate: MergeCandidate, signal: AbortSignal): Promise<Outcome> {
    try {
      return await this.#merge(candidate, signal);
    } catch (error) {
      throwIfAborted(signal);
      if (hasCode(error, 'TIMEOUT')) throw error;
      if (hasCode(error, 'FILE_NOT_FOUND')) return 'overtaken';
      report(`compacting ${candidate.id}`, error);
      return 'failed';
    }
  }

  async #merge(candidate: MergeCandidate, signal: AbortSignal): Promise<Outcome> {
    await using image = await this.#imageOf(candidate);
    const free = new Set(candidate.owned);
    const descendants: Stack[] = [];
    for (const user of candidate.users) {
      throwIfAborted(signal);
      if (await this.#descendsFrom(user, candidate)) descendants.push(user);
      else for (const id of user.layers) free.delete(id);
    }
    await using layers = await layersOf(image);
    const chosen = worthMerging(layers.filter(({ id }) => free.has(id)));
    if (chosen.length === 0) return 'declined';
    await image.compact(chosen, { dir: this.#blobs.scratch.dir, signal });

    const merged = idsOf(chosen);
    const affected = descendants.filter((user) => user.layers.some((id) => merged.includes(id)));
    return this.#commit(candidate, image, affected, merged, signal);
  }

  async #commit(
    ancestor: MergeCandidate,
    image: MemoryImage,
    descendants: Stack[],
    merged: string[],
    signal: AbortSignal,
  ): Promise<Outcome> {
    await using layers = await layersOf(image);
    await using staging = await this.#blobs.newStaging();
    const base = idsOf(layers);
    staging.offer(layers);
    await staging.stage(without(base, ancestor.layers).map(layerFile), signal);

    const restackings: Restacking[] = [
      { id: ancestor.id, disk: ancestor.disk, layers: ancestor.layers, next: describeStack(layers) },
    ];
    for (const descendant of descendants) {
      // Opening it leaves out the layers that are wholly hidden.
      const ids = [...base, ...without(descendant.layers, ancestor.layers)];
      await using restacked = await this.#blobs.openLayers(ids, image.size, staging);
      await using shown = await layersOf(restacked, signal);
      restackings.push({ ...descendant, next: describeStack(shown) });
    }
    const { applied } = await this.#catalog.restack(restackings, merged, staging.dir, signal);
    return applied ? 'merged' : 'overtaken';
  }

  /** The image that is already open is preferred, so that VMs on it build on the merged layer too. */
  async #imageOf({ id, disk, layers, bytes }: MergeCandidate): Promise<MemoryImage> {
    await using open = this.#states.tryClone(id);
    const image = disk === undefined ? open?.memory : await open?.disks[disk]?.layers();
    if (image && (await hasStack(image, layers))) return image.clone();
    return await this.#blobs.openLayers(layers, bytes);
  }

  /**
   * Proves that `user` shows the same pages as its own layers over `ancestor` would: those of the ancestor's
   * layers that it lacks must be wholly hidden. The lineage cannot tell, since it may have been pruned.
   */
  async #descendsFrom(user: Stack, ancestor: MergeCandidate): Promise<boolean> {
    const combined = [...ancestor.layers, ...without(user.layers, ancestor.layers)];
    await using image = await this.#blobs.openLayers(combined, ancestor.bytes);
    return await hasStack(image, user.layers);
  }
}

function without(ids: readonly string[], others: readonly string[]): string[] {
  const excluded = new Set(others);
  return ids.filter((id) => !excluded.has(id));
}
