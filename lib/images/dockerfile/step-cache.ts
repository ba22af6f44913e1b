import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { BuildCache } from '../cache.js';
import type { Layer, Layers } from '../layers.js';
import type { Workspace } from '../workspace.js';

const resultFile = 'result';

/** The number must rise with any change to what a step makes of its inputs. */
const keyOf = (inputs: string): string => `step1-${inputs}`;

/** Remembers which layer each step made, by the hash of its inputs. */
export class StepCache {
  /** The entries that this build used, which `gc` must keep for as long as its image exists. */
  readonly used: Set<string> = new Set();
  readonly #cache: BuildCache;
  readonly #layers: Layers;
  readonly #workspace: Workspace;

  constructor(cache: BuildCache, layers: Layers, workspace: Workspace) {
    this.#cache = cache;
    this.#layers = layers;
    this.#workspace = workspace;
  }

  async find(inputs: string): Promise<Layer | undefined> {
    const dir = await this.#cache.take(keyOf(inputs), [resultFile]);
    const layer = dir === undefined ? undefined : await this.#layerIn(dir);
    return layer && this.#use(inputs, layer);
  }

  /** If another build was quicker, gives its layer, so that both go on to share the steps that follow. */
  async record(inputs: string, layer: Layer, replaces: boolean): Promise<Layer> {
    const [key, dir] = [keyOf(inputs), await this.#workspace.newDirectory()];
    await writeFile(join(dir, resultFile), layer.key);
    const shared = await this.#cache.share(key, dir, [resultFile]);
    if (shared === dir) return this.#use(inputs, layer);
    const other = replaces ? undefined : await this.#layerIn(shared);
    if (other) return this.#use(inputs, other);
    await this.#cache.discard(key);
    await this.#cache.share(key, dir, [resultFile]);
    return this.#use(inputs, layer);
  }

  async #layerIn(dir: string): Promise<Layer | undefined> {
    return this.#layers.findByKey(await readFile(join(dir, resultFile), 'utf8'));
  }

  #use(inputs: string, layer: Layer): Layer {
    this.used.add(keyOf(inputs)).add(layer.key);
    return layer;
  }
}
