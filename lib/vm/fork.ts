import { wrongType } from '../base/arguments.js';
import { closedError } from '../base/errors.js';
import type { DiskClone } from '../disks/index.js';
import type { MemoryMode } from '../memory/index.js';
import type { Snapshot } from '../store/index.js';
import type { CaptureTimings } from './capture/capture.js';
import type { Strategy } from './capture/trackers.js';

/** In milliseconds. A restore captures nothing, so its first three are 0. */
export interface ForkTimings extends CaptureTimings {
  /** From the call until one child ran. */
  firstChildMs: number;
  /** From the call until all did. */
  totalMs: number;
}

export interface ForkFacts {
  /** The id of the VM that was forked. A restore has none. */
  readonly parent: string | undefined;
  /** The instant that all children started from. It can be kept or restored until the fork is closed. */
  readonly snapshot: Snapshot;
  /** How the parent was captured. A restore has none. */
  readonly strategy: Strategy | undefined;
  readonly memory: MemoryMode;
  /** Why the fork is not live, its memory not shared, or its children not safe from their parent's end. */
  readonly fallback: string | undefined;
  readonly timings: ForkTimings;
  /** What capturing each writable drive cost inside the pause. */
  readonly disks: readonly DiskClone[];
}

/** Children of any kind that started from one instant. Closing it kills those that were not taken. */
export class Siblings<Child extends { close(): Promise<void> }> implements ForkFacts, AsyncDisposable {
  readonly children: readonly Child[];
  readonly parent: string | undefined;
  readonly snapshot: Snapshot;
  readonly strategy: Strategy | undefined;
  readonly memory: MemoryMode;
  readonly fallback: string | undefined;
  readonly timings: ForkTimings;
  readonly disks: readonly DiskClone[];
  /** Resolves when the children no longer depend on the parent. If it rejects, they have been killed. */
  readonly drained: Promise<void>;
  readonly #taken = new Set<Child>();
  #closed: Promise<void> | undefined;

  /** @internal */
  constructor(facts: ForkFacts, children: readonly Child[]) {
    this.children = children;
    this.parent = facts.parent;
    this.snapshot = facts.snapshot;
    this.strategy = facts.strategy;
    this.memory = facts.memory;
    this.fallback = facts.fallback;
    this.timings = facts.timings;
    this.disks = facts.disks;
    this.drained = facts.snapshot.drained;
  }

  /** Lets a child outlive the fork. The caller closes it. */
  take(child: Child): Child {
    if (!this.children.includes(child)) throw wrongType('child', "one of this fork's children", child);
    if (this.#closed && !this.#taken.has(child)) throw closedError('fork');
    this.#taken.add(child);
    return child;
  }

  close(): Promise<void> {
    const rest = this.children.filter((child) => !this.#taken.has(child));
    this.#closed ??= Promise.all([this.snapshot.close(), ...rest.map((child) => child.close())]).then(
      () => undefined,
    );
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
