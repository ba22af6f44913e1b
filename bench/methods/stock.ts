import { copyFile, open, stat, unlink } from 'node:fs/promises';
import { join } from 'node:path';
import { MemoryImage } from 'vmfork/memory';
import type { Probe } from 'vmfork/testing';
import { newId } from '#lib/base/ids.js';
import { SharedFile } from '#lib/store/index.js';
import { mib } from '../guest.js';
import type { Lab } from '../lab.js';
import { times } from '../sampling.js';
import { BareHost, type BareVm, setState } from './bare-firecracker.js';
import type { Forked, Method, Subject } from './method.js';

export type StockKind = 'full' | 'diff' | 'best' | 'agentenv';

interface Family {
  kind: StockKind;
  host: BareHost;
  memoryBytes: number;
}

/**
 * The ways to fork with nothing but Firecracker's snapshots:
 * - full: a Full snapshot into a new file.
 * - diff: a Diff into a new file. After the pause it is merged with the earlier memory, if there is any.
 * - best: a Diff over a fully written spare copy of the earlier memory, which is made beforehand and not timed.
 * - agentenv: our model of AgentENV, not their code. All that was dirtied since launch goes into a new file inside
 *   the pause. That is what a Diff gives for a booted VM without a dirty log. Layers are stacked, never merged.
 */
export async function stockMethod(lab: Lab, kind: StockKind): Promise<Method> {
  const host = await BareHost.open(lab);
  return {
    async boot(memoryMiB) {
      const vm = await host.take();
      await vm.boot(lab.guest, memoryMiB, kind === 'diff' || kind === 'best');
      return new StockSubject({ kind, host, memoryBytes: (memoryMiB + lab.guest.reservedMiB) * mib }, vm, []);
    },
    [Symbol.asyncDispose]: () => host[Symbol.asyncDispose](),
  };
}

class StockSubject implements Subject {
  readonly pid: number;
  readonly probe: Probe;
  readonly #family: Family;
  readonly #vm: BareVm;
  /** The memory that the next Diff is relative to, oldest first. */
  readonly #base: SharedFile[];
  /** Removing a large file takes time, so it waits until nothing is measured. */
  readonly #stale: SharedFile[] = [];
  #spare: SharedFile | undefined;

  constructor(family: Family, vm: BareVm, base: SharedFile[]) {
    this.pid = vm.pid;
    this.probe = vm.probe;
    this.#family = family;
    this.#vm = vm;
    this.#base = base.map((file) => file.clone());
  }

  async prepare(processes: number): Promise<void> {
    await Promise.all(this.#stale.splice(0).map((file) => file.close()));
    await this.#family.host.warm(processes);
    if (this.#family.kind !== 'best' || this.#spare) return;
    const [base] = this.#base;
    this.#spare = this.#newFile();
    await (base
      ? copyFile(base.path, this.#spare.path)
      : writeZeros(this.#spare.path, this.#family.memoryBytes));
  }

  async fork(count: number, started: (child: Subject) => void): Promise<Forked> {
    const { kind, host } = this.#family;
    const vmstate = join(host.dir, newId('vmstate'));
    const dump = this.#spare ?? this.#newFile();
    this.#spare = undefined;
    const pauseMs = await this.#vm.snapshot(kind === 'full' ? 'Full' : 'Diff', vmstate, dump.path);

    const merged = kind === 'diff' && this.#base.length > 0 ? await this.#merge(dump) : undefined;
    const memory = kind === 'agentenv' ? [...this.#base, dump] : [merged ?? dump];
    await using image =
      memory.length > 1 ? await MemoryImage.open(memory.map(({ path }) => path)) : undefined;
    await using server = await image?.serve(join(host.dir, newId('socket')), { track: false });
    // Siblings start together, as vmfork's do, since that is quicker for every method.
    const parked = count > 1;
    const children = await Promise.all(
      times(count, async () => {
        const vm = await host.take();
        const path = server?.path ?? (memory[0] as SharedFile).path;
        await vm.load(vmstate, server ? 'Uffd' : 'File', path, { tracksDirtyPages: kind !== 'full', parked });
        started(new StockSubject(this.#family, vm, memory));
        return vm;
      }),
    );
    if (parked) await Promise.all(children.map((vm) => vm.call(setState('Resumed'))));
    return { pauseMs, drained: this.#tidy(vmstate, dump, merged) };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#vm[Symbol.asyncDispose]();
    await Promise.all(
      [...this.#base.splice(0), ...this.#stale.splice(0), this.#spare].map((file) => file?.close()),
    );
  }

  async #merge(diff: SharedFile): Promise<SharedFile> {
    const merged = this.#newFile();
    await using image = await MemoryImage.open([...this.#base, diff].map(({ path }) => path));
    await image.flatten(merged.path);
    return merged;
  }

  /** Gives the size of the new files. */
  async #tidy(vmstate: string, dump: SharedFile, merged: SharedFile | undefined): Promise<number> {
    const made = merged ? [merged, dump] : [dump];
    const sizes = await Promise.all(made.map(async ({ path }) => (await stat(path)).blocks * 512));
    if (this.#family.kind === 'agentenv') this.#stale.push(dump);
    else this.#stale.push(...this.#base.splice(0, 1, merged ?? dump), ...made.slice(1));
    await unlink(vmstate);
    return sizes.reduce((sum, size) => sum + size);
  }

  #newFile(): SharedFile {
    return new SharedFile(join(this.#family.host.dir, newId('memory')));
  }
}

export async function writeZeros(path: string, bytes: number): Promise<void> {
  const file = await open(path, 'w');
  const zeros = Buffer.alloc(mib);
  for (let done = 0; done < bytes; done += mib) await file.write(zeros);
  await file.close();
}
