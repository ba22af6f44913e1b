import { copyFile, open, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { MemoryImage } from 'vmfork/memory';
import type { Probe } from 'vmfork/testing';
import { newId } from '#lib/base/ids.js';
import { SharedFile } from '#lib/store/index.js';
import { mib } from '../guest.js';
import type { Lab } from '../lab.js';
import { elapsedMs, times } from '../sampling.js';
import { BareHost, type BareVm, setState } from './bare-firecracker.js';
import type { Forked, Method, Subject } from './method.js';

export type StockKind = 'full' | 'best' | 'agentenv' | 'floor';

interface Family {
  kind: StockKind;
  host: BareHost;
  memoryBytes: number;
  /** Removing a large file takes time, so it waits until nothing is measured. */
  stale: SharedFile[];
}

/**
 * The ways to fork with nothing but Firecracker's snapshots:
 * - full: a Full snapshot into a new file.
 * - best: a Diff over a fully written spare copy of the earlier memory. That copy is free.
 * - agentenv: our model of AgentENV, not their code. All that was dirtied since launch goes into a new file inside
 *   the pause. Merging it with the earlier memory is free, and stands for their stack of layers with shared pages.
 * - floor: no capture at all. The snapshot is free, and the children do not log their writes.
 *
 * Their files are in memory. Children open their parent's own disk, which is quicker than any reflink.
 */
export async function stockMethod(lab: Lab, kind: StockKind): Promise<Method> {
  const host = await BareHost.open(lab);
  return {
    async boot(memoryMiB, makeDisk) {
      const vm = await host.take();
      await vm.boot(lab.guest, memoryMiB, kind === 'best', await makeDisk?.(host.dir));
      const memoryBytes = (memoryMiB + lab.guest.reservedMiB) * mib;
      return new StockSubject({ kind, host, memoryBytes, stale: [] }, vm);
    },
    [Symbol.asyncDispose]: () => host[Symbol.asyncDispose](),
  };
}

class StockSubject implements Subject {
  readonly pid: number;
  readonly probe: Probe;
  readonly #family: Family;
  readonly #vm: BareVm;
  /** The memory that the next Diff is relative to. */
  #base: SharedFile | undefined;
  #spare: SharedFile | undefined;
  #vmstate = '';

  constructor(family: Family, vm: BareVm, base?: SharedFile) {
    this.pid = vm.pid;
    this.probe = vm.probe;
    this.#family = family;
    this.#vm = vm;
    this.#base = base?.clone();
  }

  prepare(children: number): Promise<void> {
    return this.#family.host.warm(children);
  }

  async provide(): Promise<void> {
    const { kind, host, memoryBytes, stale } = this.#family;
    await Promise.all(stale.splice(0).map((file) => file.close()));
    this.#vmstate = join(host.dir, newId('vmstate'));
    this.#spare = this.#newFile();
    if (kind === 'floor') await this.#vm.snapshot('Full', this.#vmstate, this.#spare.path);
    if (kind !== 'best') return;
    await (this.#base
      ? copyFile(this.#base.path, this.#spare.path)
      : writeZeros(this.#spare.path, memoryBytes));
  }

  async fork(count: number): Promise<Forked> {
    const { kind, host, stale } = this.#family;
    const dump = this.#spare as SharedFile;
    this.#spare = undefined;
    const pauseMs =
      kind === 'floor'
        ? 0
        : await this.#vm.snapshot(kind === 'full' ? 'Full' : 'Diff', this.#vmstate, dump.path);

    const below = kind === 'agentenv' ? this.#base : undefined;
    const memory = below ? this.#newFile() : dump;
    const freeMs = below ? await elapsedMs(() => merge([below, dump], memory)) : 0;
    // Siblings start together, as vmfork's do, since that is quicker for every method.
    const loading = { tracksDirtyPages: kind === 'best' || kind === 'agentenv', parked: count > 1 };
    const vms = await Promise.all(
      times(count, async () => {
        const vm = await host.take();
        await vm.load(this.#vmstate, 'File', memory.path, loading);
        return vm;
      }),
    );
    if (loading.parked) await Promise.all(vms.map((vm) => vm.call(setState('Resumed'))));

    const children = vms.map((vm) => new StockSubject(this.#family, vm, memory));
    if (this.#base && kind === 'best') stale.push(this.#base);
    if (kind === 'best') this.#base = memory;
    else stale.push(...new Set([dump, memory]));
    return { children, pauseMs, freeMs, drained: stat(memory.path).then(({ blocks }) => blocks * 512) };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#vm[Symbol.asyncDispose]();
    if (this.#base) this.#family.stale.push(this.#base);
    this.#base = undefined;
  }

  #newFile(): SharedFile {
    return new SharedFile(join(this.#family.host.dir, newId('memory')));
  }
}

async function merge(layers: readonly SharedFile[], into: SharedFile): Promise<void> {
  await using image = await MemoryImage.open(layers.map(({ path }) => path));
  await image.flatten(into.path);
}

export async function writeZeros(path: string, bytes: number): Promise<void> {
  const file = await open(path, 'w');
  const zeros = Buffer.alloc(mib);
  for (let done = 0; done < bytes; done += mib) await file.write(zeros);
  await file.close();
}
