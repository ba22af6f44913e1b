import { mkdir, rmdir } from 'node:fs/promises';
import { constants } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { attemptAll, report, reporting } from '../base/diagnostics.js';
import { closedError, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { holding, makeError, native } from '../base/native.js';
import type { Handle, NativeChild } from '../base/native-types.js';
import { programPath } from '../base/programs.js';
import { findOnPath } from '../base/run-tool.js';
import { abortable, type Deferred, deferred, withTimeout } from '../base/waiting.js';
import { pump } from '../firecracker/pipe.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import { killTimeoutMs } from '../firecracker/vmm.js';

/**
 * A request is "OPERATION REQUEST NUMBER...", with files beside it. The server sends "done REQUEST VALUE" or
 * "failed REQUEST CODE ERRNO MESSAGE", in any order, and "fault DRIVE CODE ERRNO MESSAGE" when a guest meets one.
 * It sends "fetch LAYER FETCH FIRST COUNT" for slots that a partial layer lacks, and "unused LAYER" at its end.
 * Drives, stacks and partial layers go by numbers that this side chooses.
 */
interface Requests {
  zeros: [stack: number, bytes: number];
  /** Gives the stack the page map of `base`, under the layers that come with the request. A whole one is 0, and any other has its presence file behind it. */
  settle: [stack: number, base: number, ...layers: number[]];
  fetched: [fetch: number, succeeded: 0 | 1];
  /** The reply comes with the stack's sealed top, as a layer. */
  finish: [stack: number];
  release: [stack: number];
  /** A file that comes with it is the drive's mirror. Gives the offset of its seal flag. */
  open: [drive: number, stack: number, bytes: number, isShared: 0 | 1];
  /** Names what was sealed. Gives 1 if that differs from the last, plus 2 if it lacks a write. */
  take: [drive: number, stack: number];
  /** Has the drive note its guest's writes, which a discard with that mark then spares. Mark 0 ends that. */
  mark: [drive: number, mark: number];
  discard: [drive: number, mark: number, ...firstPagesAndCounts: number[]];
  /** Gives 1 if the drive's mirror was ahead, and it goes on over a new stack of zeros. */
  restart: [drive: number, stack: number];
  close: [drive: number];
}

interface Answer {
  value: number;
  file: Handle<'file'> | undefined;
}

export interface ServerSettings {
  /** For tops and merged layers. */
  scratchDir: string;
  /** Whether its files must be fit to be bound into jails. */
  hasJails: boolean;
  requestTimeoutMs: number;
}

const fullSocketRetryMs = 2;
const maxLogCharacters = 2048;

/** The process that serves a host's writable drives. It dies with this one. */
export class DiskServer {
  readonly pid: number;
  readonly scratchDir: string;
  /** Where its mount is in its own mount namespace, if it has jails. */
  readonly mountDir: string;
  /** By drive: who hears of a guest's failed read or write, and of the server's end. */
  readonly listeners = new Map<number, (error: Error) => void>();
  readonly #child: NativeChild;
  readonly #socket: Handle<'pipe'>;
  readonly #timeoutMs: number;
  readonly #waiting = new Map<number, Deferred<Answer>>();
  readonly #partialLayers = new Map<number, Handle<'layer'>>();
  readonly #ended: Promise<void>;
  /** The server is told only that a fetch has failed. */
  #fetchFailure: Error | undefined;
  #greeting: Answer | undefined;
  #lastId = 1;
  #end: Error | undefined;
  #log = '';

  private constructor(child: NativeChild, mountDir: string, settings: ServerSettings) {
    this.pid = child.pid;
    this.scratchDir = settings.scratchDir;
    this.mountDir = mountDir;
    this.#child = child;
    this.#socket = child.channel as Handle<'pipe'>;
    this.#timeoutMs = settings.requestTimeoutMs;
    this.#ended = this.#watch();
  }

  /** FUSE_UNAVAILABLE if this host or user cannot mount. */
  static async start(settings: ServerSettings): Promise<DiskServer> {
    const { scratchDir, hasJails } = settings;
    const mountDir = join(scratchDir, newId('mount'));
    const fusermount = (await findOnPath('fusermount3')) ?? '';
    await mkdir(mountDir);
    const server = await native()
      .spawn([
        programPath('vmfork-disks'),
        scratchDir,
        mountDir,
        hasJails ? 'attached' : 'detached',
        fusermount,
      ])
      .then(
        (child) => new DiskServer(child, mountDir, settings),
        async (error) => {
          await rmdir(mountDir);
          throw error;
        },
      );
    try {
      server.#greeting = await server.inTime(server.#expect(0));
      return server;
    } catch (error) {
      await server.close();
      throw error;
    }
  }

  /** Why it has ended, if it has. */
  get end(): Error | undefined {
    return this.#end;
  }

  /** The file in which a pause sets a drive's seal flag. */
  get flags(): Handle<'file'> {
    if (this.#end) throw this.#end;
    return this.#greeting?.file as Handle<'file'>;
  }

  newId(): number {
    return ++this.#lastId;
  }

  pathOf(drive: number): string {
    return `/proc/${this.pid}/fd/${this.#greeting?.value}/${drive}`;
  }

  async show(drive: number, { env, pid }: FirecrackerProcess, name: string): Promise<void> {
    if (!env.owner) return env.share(name, this.pathOf(drive), 'write');
    // A jail sees this one file of the mount, and so no other VM's disk.
    await this.inTime(
      native().bindAcross(this.pid, join(this.mountDir, `${drive}`), pid, env.newMountPoint(name)),
    );
  }

  /** It has no deadline, so that the caller's picture of the server stays true. Wait through `inTime`. */
  async ask<Operation extends keyof Requests>(
    operation: Operation,
    numbers: Requests[Operation],
    files: readonly Handle<'file' | 'layer'>[] = [],
  ): Promise<Answer> {
    const id = this.newId();
    for (const text = [operation, id, ...numbers].join(' '); !this.#end; await sleep(fullSocketRetryMs)) {
      if (native().sendMessage(this.#socket, text, files)) return this.#expect(id);
    }
    throw this.#end;
  }

  async settle(stack: number, base: number, layers: readonly Handle<'layer'>[]): Promise<void> {
    const sent = layers.map((layer) => {
      const presence = native().presenceOf(layer);
      const id = presence ? this.newId() : 0;
      if (presence) this.#partialLayers.set(id, native().cloneLayer(layer));
      return { id, layer, presence };
    });
    const files = sent.flatMap(({ layer, presence }) => (presence ? [layer, presence] : [layer]));
    try {
      await this.ask('settle', [stack, base, ...sent.map(({ id }) => id)], files);
    } catch (error) {
      for (const { id } of sent) this.#forget(id);
      throw error;
    } finally {
      for (const { presence } of sent) if (presence) native().drop(presence);
    }
  }

  inTime<Value>(work: Promise<Value>, signal?: AbortSignal): Promise<Value> {
    const describe = (): string =>
      `The disk server (process ${this.pid}) did not answer in ${this.#timeoutMs} ms. Check the store's disk, or raise requestTimeoutMs.`;
    return withTimeout(abortable(work, signal), this.#timeoutMs, describe);
  }

  /** Frees a drive or a stack. A server that has ended has freed everything. */
  async free(operation: 'close' | 'release', id: number): Promise<void> {
    await this.inTime(this.ask(operation, [id])).catch((error) => {
      if (error !== this.#end) report('freeing a served disk', error);
    });
  }

  async close(): Promise<void> {
    if (!this.#end) {
      this.#finish(closedError('host'));
      native().signalChild(this.#child.handle, constants.signals.SIGKILL);
    }
    const describe = (): string => `The disk server (process ${this.pid}) outlives SIGKILL.`;
    await withTimeout(holding(this.#ended), killTimeoutMs(this.#timeoutMs), describe).catch(
      reporting('ending the disk server'),
    );
  }

  #expect(id: number): Promise<Answer> {
    const answer = deferred<Answer>();
    this.#waiting.set(id, answer);
    return answer.promise;
  }

  async #watch(): Promise<void> {
    const { handle, input, output, errors } = this.#child;
    native().drop(input);
    native().drop(output);
    const logging = pump(errors, (chunk) => {
      this.#log = (this.#log + chunk.toString()).slice(-maxLogCharacters);
    });
    await this.#listen().catch(reporting('listening to the disk server'));
    native().signalChild(handle, constants.signals.SIGKILL);
    const status = await native().childExited(handle).catch(reporting('waiting for the disk server'));
    await logging.catch(reporting("reading the disk server's output"));
    const how = status?.signal ? `by signal ${status.signal}` : `with code ${status?.code}`;
    const message = `The disk server (process ${this.pid}) has ended ${how}, and with it what VMs wrote since their last snapshots. Restore those. ${this.#log}`;
    this.#finish(new VmforkError('DISK_SERVER_LOST', message.trim(), { pid: this.pid }));
    if (this.#socket) native().drop(this.#socket);
    if (this.#greeting?.file) native().drop(this.#greeting.file);
    await attemptAll('clearing up after the disk server', [native().release(handle), rmdir(this.mountDir)]);
  }

  async #listen(): Promise<void> {
    while (this.#socket) {
      await native().whenReadable(this.#socket);
      for (
        let message = native().receiveMessage(this.#socket);
        message;
        message = native().receiveMessage(this.#socket)
      ) {
        if (message.text === '') return;
        this.#receive(message.text, message.file);
      }
    }
  }

  #receive(text: string, file: Handle<'file'> | undefined): void {
    const [kind, number, value = '', errno, ...words] = text.split(' ');
    const id = Number(number);
    if (kind === 'unused') return void this.#forget(id);
    if (kind === 'fetch') return void this.#fetch(id, Number(value), Number(errno), Number(words[0]));
    const failure = (): Error =>
      (value === 'REMOTE_FAILED' && this.#fetchFailure) ||
      makeError(value, words.join(' '), '', Number(errno));
    if (kind === 'fault') return void this.listeners.get(id)?.(failure());
    const answer = this.#waiting.get(id);
    this.#waiting.delete(id);
    if (kind === 'done') answer?.resolve({ value: Number(value), file });
    else answer?.reject(failure());
  }

  async #fetch(layer: number, fetch: number, first: number, count: number): Promise<void> {
    let succeeded: 0 | 1 = 0;
    try {
      await native().fetchSlots(this.#partialLayers.get(layer) as Handle<'layer'>, first, count);
      succeeded = 1;
    } catch (error) {
      this.#fetchFailure = error as Error;
    }
    await this.ask('fetched', [fetch, succeeded]).catch(
      (error) => error === this.#end || report('ending a fetch', error),
    );
  }

  #forget(id: number): void {
    const layer = this.#partialLayers.get(id);
    this.#partialLayers.delete(id);
    if (layer) native().release(layer).catch(reporting('closing a layer'));
  }

  #finish(end: Error): void {
    if (this.#end) return;
    this.#end = end;
    for (const answer of this.#waiting.values()) answer.reject(end);
    this.#waiting.clear();
    for (const id of this.#partialLayers.keys()) this.#forget(id);
    for (const listener of this.listeners.values()) listener(end);
  }
}
