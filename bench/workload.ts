// Lays the traces out in a probe's arena and on its disk, replays them, and checks what the replays found.
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { encodeScript, fillPattern, type Probe, type ScriptStep, touchPattern } from 'vmfork/testing';
import { newId } from '#lib/base/ids.js';
import { mib, pageBytes, verifyTile } from './guest.js';
import type { Touch } from './record/trace.js';
import { readTrace, type TraceName, traceNames } from './trace.js';

// The arena's first MiB carries disk requests. Then come the scripts, the writer's pages, and the state.
const scriptsOffset = mib;
export const writerRange = { offsetMiB: 4, mib: 4 };
export const stateOffsetMiB = 8;
// The disk has the scripts in the same place. Its written part begins below all that a replay writes.
const tilesOffsetMiB = 4;
const tileSeed = 1;
const diskBytes = 32 * 2 ** 30;
const firstStatePage = (stateOffsetMiB * mib) / pageBytes;

interface Script {
  steps: ScriptStep[];
  offset: number;
  length: number;
}

export class Workload {
  readonly #scripts = new Map<TraceName, Script>();
  #bytes = Buffer.alloc(0);

  /** A trace of more memory than `stateMiB` is folded into that, and cut in proportion. */
  static async open(stateMiB: number): Promise<Workload> {
    const workload = new Workload();
    for (const name of traceNames) {
      const { touches, memoryMiB } = await readTrace(name);
      const kept = touches.slice(0, Math.ceil((touches.length * stateMiB) / memoryMiB));
      workload.#add(
        name,
        kept.flatMap((touch) => stepsOf(touch, stateMiB)),
      );
    }
    return workload;
  }

  /** Makes a sparse disk that holds the scripts, and gives its path. */
  async makeDisk(dir: string): Promise<string> {
    const path = join(dir, newId('disk'));
    const file = await open(path, 'w');
    await file.write(this.#bytes, 0, undefined, scriptsOffset);
    await file.truncate(diskBytes).finally(() => file.close());
    return path;
  }

  /** Has a guest with that disk load the scripts, and write so much of the disk. */
  async install(probe: Probe, writtenMiB: number): Promise<void> {
    const length = Math.ceil(this.#bytes.length / pageBytes) * pageBytes;
    await probe.readDisk({ offset: scriptsOffset, length });
    await probe.fill({ mib: 1, seed: tileSeed });
    await probe.tileDisk({ offsetMiB: tilesOffsetMiB, mib: writtenMiB });
  }

  /** Plays a trace on the model. The function that it gives plays it on a guest, and compares. */
  plan(name: TraceName, model: StateModel): (probe: Probe) => Promise<void> {
    const { steps, offset, length } = this.#scripts.get(name) as Script;
    const expected = model.play(steps);
    return async (probe) => {
      const { sum } = await probe.replay({ offset, length });
      if (sum !== expected) throw new Error(`A child found wrong pages in the replay of ${name}.`);
    };
  }

  #add(name: TraceName, steps: ScriptStep[]): void {
    const bytes = encodeScript(steps);
    this.#scripts.set(name, { steps, offset: scriptsOffset + this.#bytes.length, length: bytes.length });
    this.#bytes = Buffer.concat([this.#bytes, bytes]);
    if (scriptsOffset + this.#bytes.length > writerRange.offsetMiB * mib)
      throw new RangeError('The traces have more steps than fit below the writer.');
  }
}

/** The image's pages are left out: every method maps the same read-only file, so they would only dilute the ratios. */
function stepsOf([kind, start, count]: Touch, stateMiB: number): ScriptStep[] {
  if (kind === 'image') return [];
  const isMemory = kind === 'read' || kind === 'write';
  const pages = isMemory ? (stateMiB * mib) / pageBytes : diskBytes / pageBytes - firstStatePage;
  const first = start % pages;
  return [[kind, firstStatePage + first, Math.min(count, pages - first)]];
}

/** The first word of each page of a state that was filled, and has since met only replays. */
export class StateModel {
  readonly #seed: number;
  readonly #written = new Map<number, number>();

  constructor(seed: number) {
    this.#seed = seed;
  }

  /** Gives the sum that a guest must find. */
  play(steps: readonly ScriptStep[]): number {
    const bytes = new Uint8Array(pageBytes);
    const word = new Uint32Array(bytes.buffer, 0, 1);
    let sum = 0;
    for (const [kind, first, count] of steps) {
      if (kind !== 'read' && kind !== 'write') continue;
      for (let page = first; page < first + count; page++) {
        const known = this.#written.get(page);
        if (known === undefined) fillPattern(bytes.subarray(0, 8), page * pageBytes, this.#seed);
        else word[0] = known;
        sum = (sum + (word[0] as number)) >>> 0;
        if (kind === 'read') continue;
        touchPattern(bytes, page * pageBytes, { write: true });
        this.#written.set(page, word[0] as number);
      }
    }
    return sum;
  }
}

export function verifyDisk(probe: Probe): Promise<void> {
  return verifyTile(probe, tilesOffsetMiB * mib, tileSeed);
}
