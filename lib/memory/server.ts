import { checkBoolean, checkInteger, checkOptions, wrongType } from '../base/arguments.js';
import { closedError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeGuest } from '../base/native-types.js';
import { abortable, type Deferred, deferred, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { SetAsideBudget } from './budget.js';
import { type Drainable, ServedGuest } from './guest.js';
import { checkFill, checkPath, type FillOptions } from './options.js';

export interface ServeOptions extends FillOptions, WaitOptions {
  /** The socket's owner, for a Firecracker that runs as another user. Nobody else can connect. */
  uid?: number;
  gid?: number;
  /** Track writes, which `freeze` needs. Default: true. */
  track?: boolean;
  /** Protect written blocks again in the background, which shortens the next pause. Default: true. */
  protectAhead?: boolean;
  /** Bounds the memory that captures of its guests set aside. Default: 512 MiB, for all that have none. */
  budget?: SetAsideBudget;
  /** Default: 5000. */
  handshakeTimeoutMs?: number;
  /** @internal Serves shared memory, to this child of ours alone. `siblings` start in all. */
  sharing?: { child: Handle<'child'>; siblings: number };
}

const optionNames = [
  'fillBytes',
  'replay',
  'uid',
  'gid',
  'track',
  'protectAhead',
  'budget',
  'handshakeTimeoutMs',
  'sharing',
  'signal',
] as const;
const maxUnacceptedFailures = 64;

/** The image that a server serves. */
interface Served {
  handle: Handle<'image'>;
  drained: Promise<void>;
  trail(): Handle<'trail'>;
}

const servers = new Map<number, (arrival: NativeGuest | Error) => void>();
let lastServerId = 0;

/** Serves an image to each Firecracker that connects, whether or not anyone accepts it. */
export class ImageServer<Image extends Drainable> implements AsyncDisposable {
  readonly path: string;
  readonly #id = ++lastServerId;
  readonly #toGuest: (guest: NativeGuest) => ServedGuest<Image>;
  #arrivals: (ServedGuest<Image> | Error)[] = [];
  readonly #waiters = new Set<Deferred<ServedGuest<Image>>>();
  #handle!: Handle<'server'>;
  #closed: Promise<void> | undefined;

  private constructor(path: string, toGuest: (guest: NativeGuest) => ServedGuest<Image>) {
    this.path = path;
    this.#toGuest = toGuest;
  }

  /** @internal */
  static async start<Image extends Drainable>(
    { handle, drained, trail }: Served,
    toImage: (handle: Handle<'image'>) => Image,
    socketPath: string,
    options: ServeOptions,
  ): Promise<ImageServer<Image>> {
    checkOptions('options', options, optionNames);
    const {
      uid,
      gid,
      track = true,
      protectAhead = true,
      handshakeTimeoutMs = 5000,
      budget,
      sharing,
      signal,
    } = options;
    if (budget !== undefined && !(budget instanceof SetAsideBudget))
      throw wrongType('budget', 'a SetAsideBudget', budget);
    const server = new ImageServer(
      checkPath('socketPath', socketPath),
      (guest) => new ServedGuest(guest, toImage, drained),
    );
    const nativeOptions = {
      ...checkFill(options, trail),
      budget: budget?.handle,
      sharer: sharing?.child,
      siblings: sharing?.siblings ?? 1,
      serverId: server.#id,
      uid: uid === undefined ? -1 : checkInteger('uid', uid, 0, 2 ** 32 - 2),
      gid: gid === undefined ? -1 : checkInteger('gid', gid, 0, 2 ** 32 - 2),
      track: checkBoolean('track', track),
      protectAhead: checkBoolean('protectAhead', protectAhead),
      handshakeTimeoutMs: checkInteger('handshakeTimeoutMs', handshakeTimeoutMs, 1, 2 ** 31 - 1),
    };
    throwIfAborted(signal);
    if (servers.size === 0) native().setGuestListener(route);
    servers.set(server.#id, (arrival) => server.#receive(arrival));
    try {
      server.#handle = native().serve(handle, server.path, nativeOptions);
    } catch (error) {
      servers.delete(server.#id);
      throw error;
    }
    return server;
  }

  /** Gives the next guest that has connected, or rejects with the reason why its handshake failed. */
  async accept(options: WaitOptions = {}): Promise<ServedGuest<Image>> {
    const { signal } = checkOptions('options', options, ['signal']);
    throwIfAborted(signal);
    const arrival = this.#arrivals.shift();
    if (arrival instanceof Error) throw arrival;
    if (arrival) return arrival;
    if (this.#closed) throw closedError('server');
    const waiter = deferred<ServedGuest<Image>>();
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

  #receive(raw: NativeGuest | Error): void {
    const arrival = raw instanceof Error ? raw : this.#toGuest(raw);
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

function route(serverId: number, arrival: NativeGuest | Error): void {
  const receive = servers.get(serverId);
  if (receive) receive(arrival);
  else if (!(arrival instanceof Error)) native().drop(arrival.handle);
}
