import { wrongType } from '../base/arguments.js';
import { report } from '../base/diagnostics.js';
import { allOrUndo, throwIfAborted } from '../base/waiting.js';
import type { MemoryImage, MemoryLayer } from '../memory/index.js';
import type { Blobs } from './blobs/blobs.js';
import { checksumOf } from './blobs/file-checksums.js';
import type { FlatFiles } from './blobs/flat-files.js';
import { describeStack, idsOf, type Layers, layersOf, toOwnLayer } from './blobs/layers.js';
import type { Catalog } from './catalog/catalog.js';
import type { Changed, Holder, KeepRequest } from './catalog/records.js';
import type { Compactor } from './compactor.js';
import { tidyLayers } from './disk-image.js';
import { writingIn } from './file-system.js';
import { layerFile } from './layout.js';
import { toStoredDrives } from './linked-drives.js';
import type { StoredManifest } from './manifest.js';
import { worthMerging } from './merge-policy.js';
import type { OpenStates } from './open-states.js';
import type { SavedState } from './saved-state.js';
import { isDriveName, type Json, sum } from './values.js';

type Signal = AbortSignal | undefined;
type Commit<Result> = (manifest: StoredManifest, staging: string) => Promise<Result>;

/** Up to this depth, a chain stores no page twice. */
const maxPlainStack = 32;
/** Beyond it, the bytes that a keep may typically merge for each new one. */
const mergeAllowance = 2;

/** Makes states durable, and tidies up after those that go. */
export class StateWriter {
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #states: OpenStates;
  readonly #flatFiles: FlatFiles;
  readonly #compactor: Compactor;

  constructor(
    catalog: Catalog,
    blobs: Blobs,
    states: OpenStates,
    flatFiles: FlatFiles,
    compactor: Compactor,
  ) {
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#states = states;
    this.#flatFiles = flatFiles;
    this.#compactor = compactor;
  }

  /** Gives the name under which it was kept. */
  async keep(state: SavedState, request: KeepRequest, signal: Signal): Promise<string> {
    await using held = state.clone();
    await this.#catalog.checkNameFree(held.id, request, signal);
    const replaced = request.name !== undefined && request.replace ? { name: request.name } : undefined;
    const { name } = await this.#save(held, replaced, signal, (manifest, staging) =>
      this.#catalog.keep(manifest, staging, request, signal),
    ).catch(writingIn(this.#blobs.dir));
    this.#states.warm(held);
    return name;
  }

  async suspend(vm: string, state: SavedState, info: Json, signal: Signal): Promise<void> {
    await using held = state.clone();
    const request = { vm, info, lease: this.#blobs.scratch.lease };
    await this.#save(held, { vm }, signal, (manifest, staging) =>
      this.#catalog.suspend(manifest, staging, request, signal),
    ).catch(writingIn(this.#blobs.dir));
  }

  /** To be called with the result of every write that may have dropped states. */
  async tidyAfter({ dropped }: Changed<object>): Promise<void> {
    if (dropped.length === 0) return;
    this.#compactor.request();
    await Promise.all([this.#states.cool(dropped), this.#flatFiles.forget(dropped)]);
  }

  async #save<Result extends Changed<{ missing: string[] }>>(
    state: SavedState,
    replaced: Holder | undefined,
    signal: Signal,
    commit: Commit<Result>,
  ): Promise<Result> {
    const { id, origin, machine, vmstate, memory, files } = state;
    const badName = Object.keys({ ...files, ...state.disks, ...state.linked }).find(
      (name) => !isDriveName(name),
    );
    if (badName !== undefined)
      throw wrongType("A drive's name", 'letters, digits, "_", "." and "-"', badName);
    this.#states.register(state);

    const disks = Object.entries(state.disks);
    // A disk that was not written since its layers left the store would bring their hidden blocks back in.
    const tidied = disks.map(async ([, disk]) =>
      tidyLayers(await disk.layers(signal), this.#blobs.scratch.dir, signal),
    );
    const images = [memory, ...tidied];
    const stacks = await allOrUndo(
      images.map(async (image) => this.#layersToKeep(id, await image, replaced, signal)),
      (layers) => layers[Symbol.asyncDispose](),
    );
    try {
      // What is kept must not depend on the bucket.
      await Promise.all(stacks.flat().map((layer) => layer.fetch(signal)));
      const [layers = [], ...diskLayers] = stacks.map(describeStack);
      const manifest: StoredManifest = {
        id,
        origin,
        machine,
        vmstate,
        linked: await toStoredDrives(state.linked),
        memoryBytes: memory.size,
        layers,
        stacks: disks.map(([name, { size }], index) => ({
          name,
          bytes: size,
          layers: diskLayers[index] ?? [],
        })),
        disks: await Promise.all(
          Object.entries(files).map(async ([name, file]) => ({
            name,
            id: file.id,
            checksum: await checksumOf(file, signal),
          })),
        ),
      };
      await using staging = await this.#blobs.newStaging();
      staging.offer(stacks.flat(), Object.values(files));
      const result = await staging.commit(() => commit(manifest, staging.dir), signal);
      await Promise.all([this.#flatFiles.share(id), this.tidyAfter(result)]);
      return result;
    } finally {
      await Promise.all(stacks.map((layers) => layers[Symbol.asyncDispose]()));
    }
  }

  /** A merge is made in the state's own image, so that the VM's later captures build on it. */
  async #layersToKeep(
    id: string,
    image: MemoryImage,
    replaced: Holder | undefined,
    signal: Signal,
  ): Promise<Layers> {
    const dir = this.#blobs.scratch.dir;
    const layers = await layersOf(image, signal);
    let isFinal = false;
    try {
      if (idsOf(layers).includes('')) {
        await using copy = await toOwnLayer(image, dir, signal);
        return await layersOf(copy);
      }
      const hasWaited = await this.#compactor.waitForMergeOf(idsOf(layers), signal);
      const chosen = hasWaited ? [] : await this.#chooseMerge(id, layers, replaced, signal);
      isFinal = !hasWaited && chosen.length === 0;
      if (isFinal) return layers;
      await merge(image, chosen, dir, signal);
      return await layersOf(image, signal);
    } finally {
      if (!isFinal) await layers[Symbol.asyncDispose]();
    }
  }

  async #chooseMerge(
    id: string,
    layers: Layers,
    replaced: Holder | undefined,
    signal: Signal,
  ): Promise<MemoryLayer[]> {
    // What only the replaced state has in the store can be merged at no cost in space.
    const shared = replaced && (await this.#catalog.layersSharedBeyond(idsOf(layers), replaced, signal));
    let chosen = shared ? worthMerging(layers.filter((layer) => !shared.includes(layer.id))) : [];
    if (chosen.length === 0 && layers.length > maxPlainStack) {
      const stored = await this.#catalog.storedBlobs(idsOf(layers).map(layerFile), signal);
      const added = layers.filter((layer) => !stored.has(layerFile(layer.id)));
      chosen = worthMerging(affordable(layers, sum(added.map(({ neededBytes }) => neededBytes))));
    }
    return chosen.length > 0 && !(await this.#catalog.hasState(id, signal)) ? chosen : [];
  }
}

/**
 * The smallest layers that fit into a random budget, which keeps a chain's stacks short as a skip list's
 * paths are. With a fixed depth instead, every one of a thousand siblings at that depth would copy the chain.
 */
function affordable(layers: Layers, addedBytes: number): MemoryLayer[] {
  let budget = (mergeAllowance * addedBytes) / (1 - Math.random());
  return layers
    .toSorted((a, b) => a.neededBytes - b.neededBytes)
    .filter(({ neededBytes }) => {
      budget -= neededBytes;
      return budget >= 0;
    });
}

/** Without the merge the stack is only longer, so nothing but an abort is the caller's failure. */
async function merge(image: MemoryImage, layers: MemoryLayer[], dir: string, signal: Signal): Promise<void> {
  if (layers.length === 0) return;
  await image.compact(layers, { dir, signal }).catch((error: unknown) => {
    throwIfAborted(signal);
    report('merging layers for a keep', error);
  });
}
