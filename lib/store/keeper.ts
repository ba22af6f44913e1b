import { wrongType } from '../base/arguments.js';
import { abortable, ignore } from '../base/waiting.js';
import type { MemoryImage } from '../memory/index.js';
import type { Compactor } from './compactor.js';
import type { StoreContext } from './context.js';
import type { Changed } from './database/files.js';
import type { KeepRequest } from './database/names.js';
import type { StateRecord } from './database/states.js';
import type { FlatFiles } from './flat-files.js';
import { checkLinkedDrives } from './linked-drives.js';
import { worthMerging } from './merge-policy.js';
import type { OpenStates } from './open-states.js';
import { releaseAfter, type SavedState } from './saved-state.js';
import { describeStack, toOwnLayer, withImage, withLayers } from './stacks.js';
import { addDiskSource, commitWithFiles, layerSources } from './staging.js';
import { isDriveName, type Json } from './values.js';

type Holder = { name: string } | { vm: string };

/** Makes states durable, and tidies up after those that go. */
export class Keeper {
  readonly #context: StoreContext;
  readonly #states: OpenStates;
  readonly #flatFiles: FlatFiles;
  readonly #compactor: Compactor;

  constructor(context: StoreContext, states: OpenStates, flatFiles: FlatFiles, compactor: Compactor) {
    this.#context = context;
    this.#states = states;
    this.#flatFiles = flatFiles;
    this.#compactor = compactor;
  }

  /** Gives the name under which it was kept. */
  keep(state: SavedState, request: KeepRequest, signal: AbortSignal | undefined): Promise<string> {
    const { database } = this.#context;
    return releaseAfter(state.clone(), async () => {
      const { name, replace } = request;
      if (name !== undefined && !replace) {
        await abortable(database.callNow('checkNameFree', name, state.id, false), signal);
      }
      const replaced = name !== undefined && replace ? { name } : undefined;
      const kept = await this.#save(state, replaced, signal, (record, staging) =>
        database.call('keepSnapshot', record, staging, request),
      );
      this.#states.warm(state);
      return kept.name;
    });
  }

  suspend(vm: string, state: SavedState, info: Json, signal: AbortSignal | undefined): Promise<void> {
    const { database, lease } = this.#context;
    return releaseAfter(state.clone(), async () => {
      await this.#save(state, { vm }, signal, (record, staging) =>
        database.call('suspendVm', record, staging, { vm, info, lease }),
      );
    });
  }

  /** To be called with the result of every transaction that may have dropped states. */
  async tidyAfter({ dropped }: Changed<object>): Promise<void> {
    if (dropped.length === 0) return;
    this.#compactor.request();
    await Promise.all([this.#states.cool(dropped), this.#flatFiles.forget(dropped)]);
  }

  async #save<Result extends Changed<{ missing: string[] }>>(
    state: SavedState,
    replaced: Holder | undefined,
    signal: AbortSignal | undefined,
    commit: (record: StateRecord, staging: string) => Promise<Result>,
  ): Promise<Result> {
    const { id, origin, machine, vmstate, memory } = state;
    const badName = [...Object.keys(state.files), ...Object.keys(state.linked)].find(
      (name) => !isDriveName(name),
    );
    if (badName !== undefined)
      throw wrongType("A drive's name", 'letters, digits, "_", "." and "-"', badName);
    this.#states.register(state);
    await checkLinkedDrives(state.linked);
    const linked = Object.entries(state.linked).map(([name, { path, size, mtimeMs }]) => ({
      name,
      path,
      size,
      mtimeMs,
    }));
    await memory.waitUntilDrained({ signal });

    const result = await withImage(this.#prepare(state, replaced, signal), (image) =>
      withLayers(image, (layers) => {
        const sources = layerSources(layers);
        const disks = Object.entries(state.files).map(([name, file]) => {
          addDiskSource(sources, file.id, file.path);
          return { name, id: file.id };
        });
        const stack = describeStack(layers);
        const record = {
          id,
          memoryBytes: image.size,
          origin,
          layers: stack,
          disks,
          linked,
          machine,
          vmstate,
        };
        return commitWithFiles(this.#context.scratchDir, sources, signal, (staging) =>
          commit(record, staging),
        );
      }),
    );
    await Promise.all([this.#flatFiles.onKept(id), this.tidyAfter(result)]);
    return result;
  }

  /** The image whose layers are to be kept. */
  async #prepare(
    { id, memory }: SavedState,
    replaced: Holder | undefined,
    signal: AbortSignal | undefined,
  ): Promise<MemoryImage> {
    const { database, scratchDir } = this.#context;
    const ids = await withLayers(memory, (layers) => layers.map((layer) => layer.id));
    if (ids.includes('')) return toOwnLayer(memory, scratchDir, signal);
    await abortable(this.#compactor.waitForMergeOf(ids), signal);

    // What only the replaced state has in the store is best merged now, while the VM is still on this image.
    const shared = replaced && (await database.callNow('layersSharedBeyond', ids, replaced));
    if (shared && !(await database.callNow('hasState', id))) {
      const merging = withLayers(memory, async (layers) => {
        const chosen = worthMerging(layers.filter((layer) => !shared.includes(layer.id)));
        if (chosen.length > 0) await memory.compact(chosen, { dir: scratchDir });
      });
      // Without the merge the stack is only longer.
      await abortable(merging.catch(ignore), signal);
    }
    return memory.clone();
  }
}
