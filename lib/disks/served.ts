import { report } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { deferred, ended, optional } from '../base/waiting.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import type { ByteRange } from '../memory/index.js';
import { pageBytes } from '../memory/options.js';
import type { DiskImage } from '../store/index.js';
import type { DiskCapture, Writable } from './disk.js';
import type { DiskServer } from './server.js';
import { emptyStack, mirrorImage, ServedStack, sealedImage, stackOf } from './stacks.js';

const maxUnsettled = 16;
const maxRangesInRequest = 2048;
const taken = { changed: 1, incomplete: 2 } as const;

/** A drive of the disk server. A capture seals what the guest has written, and moves no data. */
export class ServedDrive implements Writable {
  readonly path: string;
  readonly failed: Promise<Error>;
  readonly #server: DiskServer;
  readonly #id: number;
  readonly #mirror: Handle<'file'> | undefined;
  #flagOffset = 0;
  /** The disk at its last seal. */
  #image: DiskImage;
  #stack: ServedStack;
  /** For a mirror: the copy of the file that all its seals build on. */
  #copy: DiskImage | undefined;
  /** The latest request that changes `#image`. Its caller may have stopped waiting. */
  #changing: Promise<unknown> = Promise.resolve();
  #isClosed = false;

  private constructor(server: DiskServer, image: DiskImage, stack: ServedStack, mirror?: Handle<'file'>) {
    this.#server = server;
    this.#id = server.newId();
    this.#image = image.clone();
    this.#stack = stack;
    this.#mirror = mirror;
    this.path = server.pathOf(this.#id);
    const failure = deferred<Error>();
    this.failed = failure.promise;
    server.listeners.set(this.#id, (error) => {
      // For the rest, such as a full store, the guest gets an I/O error, as it would from a plain file.
      if (hasCode(error, 'LAYER_DAMAGED', 'REMOTE_FAILED', 'DISK_SERVER_LOST')) failure.resolve(error);
      else if (error !== server.end) report('serving a drive', error);
    });
  }

  static async open(server: DiskServer, image: DiskImage, signal: AbortSignal): Promise<ServedDrive> {
    return new ServedDrive(server, image, await stackOf(image, server, signal)).#open(signal);
  }

  /** The guest reads and writes the user's file, and captures come from a copy that follows it. */
  static async mirror(
    server: DiskServer,
    path: string,
    size: number,
    signal: AbortSignal,
  ): Promise<ServedDrive> {
    const file = await native().openFile(path, true);
    const stack = await emptyStack(server, size, signal).catch((error) => {
      native().drop(file);
      throw error;
    });
    await using image = mirrorImage(server, stack, file, size);
    const drive = new ServedDrive(server, image, stack, file);
    drive.#copy = image.clone();
    return await drive.#open(signal);
  }

  showTo(process: FirecrackerProcess, name: string): Promise<void> {
    return this.#server.show(this.#id, process, name);
  }

  async prepare(signal: AbortSignal): Promise<DiskCapture> {
    const server = this.#server;
    await server.inTime(this.#mirror ? this.#change(() => this.#catchUp()) : ended(this.#changing), signal);
    await this.#copy?.layers(signal);
    if (this.#stack.unsettled >= maxUnsettled) await this.#image.layers(signal);

    let taking: Promise<void> | undefined;
    const take = (): Promise<void> => (taking ??= this.#change(() => this.#take()));
    return {
      seal: { flags: server.flags, offset: this.#flagOffset },
      image: async () => {
        await server.inTime(take(), signal);
        return this.#image.clone();
      },
      // A pause that failed may have set the flag, and the next must not find that seal.
      close: async () => void take(),
    };
  }

  async discard(listUnused: () => AsyncIterable<readonly ByteRange[]>, signal: AbortSignal): Promise<void> {
    const server = this.#server;
    const mark = server.newId();
    await server.inTime(server.ask('mark', [this.#id, mark]), signal);
    try {
      for await (const ranges of listUnused()) {
        const pages = ranges.map(({ offset, length }) => {
          const first = Math.ceil(offset / pageBytes);
          return [first, Math.max(0, Math.floor((offset + length) / pageBytes) - first)];
        });
        while (pages.length > 0) {
          const batch = pages.splice(0, maxRangesInRequest).flat();
          await server.inTime(server.ask('discard', [this.#id, mark, ...batch]), signal);
        }
      }
    } finally {
      await server.inTime(server.ask('mark', [this.#id, 0]));
    }
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    this.#server.listeners.delete(this.#id);
    await ended(this.#server.inTime(this.#changing));
    await Promise.all([this.#server.free('close', this.#id), this.#image.close(), this.#copy?.close()]);
    if (this.#mirror) await native().release(this.#mirror);
  }

  async #open(signal: AbortSignal): Promise<ServedDrive> {
    const opening = this.#change(async () => {
      const files = this.#mirror ? [this.#mirror] : [];
      this.#flagOffset = (
        await this.#server.ask('open', [this.#id, this.#stack.id, this.#image.size, 0], files)
      ).value;
    });
    await this.#server.inTime(opening, signal).catch(async (error) => {
      await this.close();
      throw error;
    });
    return this;
  }

  #change(work: () => Promise<void>): Promise<void> {
    const changing = optional(ended(this.#changing).then(() => (this.#isClosed ? undefined : work())));
    this.#changing = changing;
    return changing;
  }

  async #take(): Promise<void> {
    const stack = new ServedStack(this.#server, this.#server.newId(), this.#stack);
    const { value } = await this.#server.ask('take', [this.#id, stack.id]);
    if (value & taken.changed) {
      this.#image = sealedImage(this.#server, stack, this.#image);
      this.#stack = stack;
    }
    if (value & taken.incomplete) {
      const path = this.#server.scratchDir;
      const message = `Not all writes to a drive could be copied to ${path}. Free some space there, and try again.`;
      throw new VmforkError('DISK_FULL', message, { path });
    }
  }

  /** Copies the user's file again if another program has changed it, or the store had no room for a write. */
  async #catchUp(): Promise<void> {
    const stack = new ServedStack(this.#server, this.#server.newId());
    if (!(await this.#server.ask('restart', [this.#id, stack.id])).value) return;
    const old = [this.#image, this.#copy];
    this.#image = mirrorImage(this.#server, stack, this.#mirror as Handle<'file'>, this.#image.size);
    this.#copy = this.#image.clone();
    this.#stack = stack;
    await Promise.all(old.map((image) => image?.close()));
  }
}
