import { execFile, spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { type FillOptions, MemoryImage } from 'vmfork/memory';
import type { Probe } from 'vmfork/testing';
import { newId } from '#lib/base/ids.js';
import { findOnPath } from '#lib/base/run-tool.js';
import type { Lab } from './lab.js';
import { BareHost } from './methods/bare-firecracker.js';

export interface Loaded extends AsyncDisposable {
  probe: Probe;
  pid: number;
  /** Known only where vmfork serves them. */
  faults?(): number;
}

/** Loads one snapshot into a pre-started Firecracker, in one way. */
export type Backend = () => Promise<Loaded>;

/** One snapshot of a filled guest, as Firecracker's memory file and as a layer of ours. */
export class Specimen implements AsyncDisposable {
  readonly host: BareHost;
  readonly memory: string;
  readonly layer: string;
  readonly #vmstate: string;

  private constructor(host: BareHost) {
    this.host = host;
    [this.#vmstate, this.memory, this.layer] = ['vmstate', 'memory', 'layer'].map((name) =>
      join(host.dir, name),
    ) as [string, string, string];
  }

  static async make(lab: Lab, parentDir: string, filledMiB: number): Promise<Specimen> {
    const specimen = new Specimen(await BareHost.open(lab, parentDir));
    await using vm = await specimen.host.take();
    await vm.boot(lab.guest, filledMiB + 16, false);
    await vm.probe.fill({ mib: filledMiB, seed: 1 });
    await vm.snapshot('Full', specimen.#vmstate, specimen.memory);
    await using whole = await MemoryImage.open([specimen.memory]);
    await using zeros = MemoryImage.zeros(whole.size);
    await using layered = zeros.overlay(whole, { path: specimen.layer });
    await layered.waitUntilDrained();
    return specimen;
  }

  readonly file: Backend = async () => {
    const vm = await this.host.take();
    await vm.load(this.#vmstate, 'File', this.memory);
    return vm;
  };

  /** Firecracker's example handler, which fills 4 KiB at a time. Undefined if it is not on PATH. */
  async plainHandler(): Promise<Backend | undefined> {
    const program = await findOnPath('uffd_on_demand_handler');
    if (!program) return undefined;
    return async () => {
      const socket = join(this.host.dir, newId('socket'));
      const handler = spawn(program, [socket, this.memory], { stdio: 'ignore' });
      do await sleep(5);
      while (!existsSync(socket));
      const vm = await this.host.take();
      await vm.load(this.#vmstate, 'Uffd', socket);
      const close = (): Promise<void> => vm[Symbol.asyncDispose]().finally(() => handler.kill('SIGKILL'));
      return { probe: vm.probe, pid: vm.pid, [Symbol.asyncDispose]: close };
    };
  }

  /** Served with checksums and write tracking, as a child of a fork is. */
  lazy(image: MemoryImage, options: FillOptions): Backend {
    return async () => {
      const vm = await this.host.take();
      await using server = await image.serve(join(vm.dir, 'memory.sock'), options);
      const [guest] = await Promise.all([server.accept(), vm.load(this.#vmstate, 'Uffd', 'memory.sock')]);
      const faults = (): number => guest.stats().faults;
      return { probe: vm.probe, pid: vm.pid, faults, [Symbol.asyncDispose]: () => vm[Symbol.asyncDispose]() };
    };
  }

  /** Takes both files out of the page cache. That does nothing on tmpfs. */
  async chill(): Promise<void> {
    for (const path of [this.memory, this.layer]) {
      const file = await open(path);
      await file.sync().finally(() => file.close());
      await promisify(execFile)('dd', [`if=${path}`, 'iflag=nocache', 'count=0']);
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.host[Symbol.asyncDispose]();
  }
}
