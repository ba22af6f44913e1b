import { createHash } from 'node:crypto';
import { applyChange, costOf } from '../changes.js';
import type { Layer } from '../layers.js';
import type { Tree } from '../tree.js';
import { Budget, type Workspace } from '../workspace.js';
import type { Settings } from './settings.js';

/** A stage as far as it has been built. */
export class Stage {
  readonly tree: Tree;
  readonly settings: Settings;
  readonly #budget: Budget;
  readonly #workspace: Workspace;
  /** Every layer that was applied, in order. */
  readonly #history: Layer[] = [];

  private constructor(tree: Tree, settings: Settings, maxMiB: number, workspace: Workspace) {
    this.tree = tree;
    this.settings = settings;
    this.#budget = new Budget(maxMiB);
    this.#workspace = workspace;
  }

  /** Starts from what `layers` have made of `tree`, which stays as it is. */
  static async from(
    { tree, layers }: { tree: Tree; layers: readonly Layer[] },
    settings: Settings,
    maxMiB: number,
    workspace: Workspace,
  ): Promise<Stage> {
    const stage = new Stage(await tree.clone(workspace), settings, maxMiB, workspace);
    for (const layer of layers) await stage.#count(layer);
    return stage;
  }

  /** Once each, the lowest first. One that occurs again takes its later place. */
  get layers(): Layer[] {
    const latest = new Map<string, Layer>();
    for (const layer of this.#history) {
      latest.delete(layer.key);
      latest.set(layer.key, layer);
    }
    return [...latest.values()];
  }

  /** Depends on what the earlier steps made, so a step that ran again never gets the results that followed its last run. */
  keyOf(inputs: unknown): string {
    const text = JSON.stringify([this.#history.map(({ key }) => key), inputs]);
    return createHash('sha256').update(text).digest('hex');
  }

  async add(layer: Layer): Promise<void> {
    await this.#count(layer);
    this.tree.startLayer();
    for (const change of layer.changes) {
      await this.#workspace.pace();
      applyChange(this.tree, change);
    }
  }

  async #count(layer: Layer): Promise<void> {
    this.#history.push(layer);
    for (const change of layer.changes) {
      await this.#workspace.pace();
      this.#budget.spend(...costOf(change));
    }
  }
}
