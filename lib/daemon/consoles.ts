import { EventEmitter, once } from 'node:events';
import { mkdir, readdir, readFile, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
import { hasCode, rethrow } from '../base/errors.js';
import type { Vm } from '../index.js';

const maxKept = 100;

/** Keeps the last output of VMs that were suspended or ended by themselves, since the daemon may leave with them. */
export class Consoles {
  readonly #dir: string;
  readonly #closings = new EventEmitter().setMaxListeners(0);
  #writing: Promise<void> = Promise.resolve();

  constructor(dir: string) {
    this.#dir = dir;
  }

  close(vm: Vm, isWanted: boolean): void {
    this.#closings.emit(vm.id);
    this.#replace(vm.id, isWanted ? vm.console.recent() : undefined);
  }

  /** Resolves when the VM ends or is suspended. */
  async closed(vm: Vm, signal: AbortSignal): Promise<void> {
    await once(this.#closings, vm.id, { signal });
  }

  forget(id: string): void {
    this.#replace(id, undefined);
  }

  async read(id: string): Promise<Buffer> {
    await this.flush();
    return readFile(join(this.#dir, id)).catch((error) =>
      hasCode(error, 'ENOENT') ? Buffer.alloc(0) : rethrow(error),
    );
  }

  flush(): Promise<void> {
    return this.#writing;
  }

  #replace(id: string, output: Buffer | undefined): void {
    const write = async (): Promise<void> => {
      if (!output?.length) return rm(join(this.#dir, id), { force: true });
      await mkdir(this.#dir, { recursive: true });
      await writeFile(join(this.#dir, id), output, { mode: 0o600 });
      await this.#trim();
    };
    this.#writing = this.#writing.then(write).catch(reporting(`keeping the console of ${id}`));
  }

  async #trim(): Promise<void> {
    const paths = (await readdir(this.#dir)).map((name) => join(this.#dir, name));
    if (paths.length <= maxKept) return;
    const files = await Promise.all(paths.map(async (path) => ({ path, at: (await stat(path)).mtimeMs })));
    for (const { path } of files.sort((a, b) => b.at - a.at).slice(maxKept)) await rm(path);
  }
}
