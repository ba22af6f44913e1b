import { checkBoolean, checkInteger, checkOptions } from '../base/arguments.js';
import { closedError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeGuest } from '../base/native-types.js';
import { abortable, type Deferred, deferred, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { MemoryGuest } from './guest.js';
import { checkFill, checkPath, type FillOptions } from './options.js';

export interface ServeOptions extends FillOptions, WaitOptions {
  /** The socket's owner, for a Firecracker that runs as another user. Nobody else can connect. */
  uid?: number;
  gid?: number;
  /** Track writes, which `freeze` needs. Default: true. */
  track?: boolean;
  /** Protect written blocks again in the background, which shortens the next pause. Default: true. */
  protectAhead?: boolean;
  /** Default: 5000. */
  handshakeTimeoutMs?: number;
}

const optionNames = [
  'fillBytes',
  'replay',
  'uid',
  'gid',
  'track',
  'protectAhead',
  'handshakeTimeoutMs',
  'signal',
] as const;
const maxUnacceptedFailures = 64;

const servers = new Map<number, MemoryServer>();
let lastServerId = 0;

/** Serves an image to each Firecracker that connects, whether or not anyone accepts it. */
export class MemoryServer implements AsyncDisposable {
  readonly path: string;
  readonly #id = ++lastServerId;
  readonly #imageDrained: Promise<void>;
  #arrivals: (MemoryGuest | Error)[] = [];
  readonly #waiters = new Set<Deferred<MemoryGuest>>();
  #handle!: Handle<'server'>;
  #closed: Promise<void> | undefined;

  private constructor(path: string, imageDrained: Promise<void>) {
    this.path = path;
    this.#imageDrained = imageDrained;
  }

  /** @internal */
  static async start(
    image: Handle<'image'>,
    imageDrained: Promise<void>,
    trail: () => Handle<'trail'>,
    socketPath: string,
    options: ServeOptions,
  ): Promise<MemoryServer> {
    checkOptions('options', options, optionNames);
    const { uid, gid, track = true, protectAhead = true, handshakeTimeoutMs = 5000, signal } = options;
    const server = new MemoryServer(checkPath('socketPath', socketPath), imageDrained);
    const nativeOptions = {
      ...checkFill(options, trail),
      serverId: server.#id,
      uid: uid === undefined ? -1 : checkInteger('uid', uid, 0, 2 ** 32 - 2),
      gid: gid === undefined ? -1 : checkInteger('gid', gid, 0, 2 ** 32 - 2),
      track: checkBoolean('track', track),
      protectAhead: checkBoolean('protectAhead', protectAhead),
      handshakeTimeoutMs: checkInteger('handshakeTimeoutMs', handshakeTimeoutMs, 1, 2 ** 31 - 1),
    };
    throwIfAborted(signal);
    if (servers.size === 0) native().setGuestListener(MemoryServer.#route);
    servers.set(server.#id, server);
    try {
      server.#handle = await native().serve(image, server.path, nativeOptions);
    } catch (error) {
      servers.delete(server.#id);
      throw error;
    }
    return server;
  }

  /** Gives the next guest that has connected, or rejects with the reason why its handshake failed. */
  async accept(options: WaitOptions = {}): Promise<MemoryGuest> {
    const { signal } = checkOptions('options', options, ['signal']);
    throwIfAborted(signal);
    const arrival = this.#arrivals.shift();
    if (arrival instanceof Error) throw arrival;
    if (arrival) return arrival;
    if (this.#closed) throw closedError('server');
    const waiter = deferred<MemoryGuest>();
    const giveUp = (): boolean => this.#waiters.delete(waiter);
    this.#waiters.add(waiter);
    signal?.addEventListener('abort', giveUp);
    return holding(abortable(waiter.promise, signal)).finally(() =>
      signal?.removeEventListener('abort', giveUp),
    );
  }

  /** Stops new loads and removes the socket. Its guests are served on. */
  close(): Promise<void> {
    this.#closed ??= native()
      .closeServer(this.#handle)
      .then(() => {
        servers.delete(this.#id);
        for (const waiter of this.#waiters) waiter.reject(closedError('server'));
      });
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  static #route(serverId: number, arrival: NativeGuest | Error): void {
    const server = servers.get(serverId);
    if (server) server.#receive(arrival);
    else if (!(arrival instanceof Error)) native().drop(arrival.handle);
  }

  #receive(raw: NativeGuest | Error): void {
    const arrival = raw instanceof Error ? raw : new MemoryGuest(raw, this.#imageDrained);
    const [waiter] = this.#waiters;
    if (waiter) {
      this.#waiters.delete(waiter);
      if (arrival instanceof Error) waiter.reject(arrival);
      else waiter.resolve(arrival);
      return;
    }
    this.#arrivals.push(arrival);
    // Where nobody ever accepts, only live guests and the latest failures are worth their memory.
    const over = this.#arrivals.filter((item) => item instanceof Error || item.hasEnded);
    if (over.length > maxUnacceptedFailures)
      this.#arrivals = this.#arrivals.filter((item) => item !== over[0]);
  }
}
