import type { MessageInitShape } from '@bufbuild/protobuf';
import { hasCode } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import { deferred } from '../../base/waiting.js';
import { ApiError } from '../context.js';
import type { Streams } from '../streams.js';
import type { ChangeSchema } from './generated/filesystem_pb.js';

export type Change = MessageInitShape<typeof ChangeSchema>;

interface Watcher {
  sandbox: string;
  stop: AbortController;
  idle: NodeJS.Timeout;
  changes: Change[];
  bytes: number;
  failure?: unknown;
  onTaken?: () => void;
}

/** Then the guest holds further events, until it too is full and ends the watch. */
const maxHeldBytes = 2 ** 20;
const bytesPerChange = 100;
const idleMs = 3_600_000;
/** One for an event to arrive, and one for its entry. */
const quietRounds = 2;
const maxRounds = 6;

/** Watches that are polled. They are the only thing that a restart of the gateway loses. */
export class Watchers {
  readonly #streams: Streams;
  readonly #all = new Map<string, Watcher>();

  constructor(streams: Streams) {
    this.#streams = streams;
  }

  async add(sandbox: string, open: (signal: AbortSignal) => Promise<AsyncIterable<Change>>): Promise<string> {
    const [id, stop] = [newId('watcher'), new AbortController()];
    this.#streams.hold(stop.signal);
    const idle = setTimeout(() => this.#drop(id), idleMs).unref();
    const watcher: Watcher = { sandbox, stop, idle, changes: [], bytes: 0 };
    this.#all.set(id, watcher);
    try {
      collect(watcher, await open(stop.signal)).catch((error) => {
        watcher.failure = error;
        // Nobody comes back for the watchers of a sandbox that has ended.
        if (hasCode(error, 'INVALID_STATE', 'CLOSED')) this.#drop(id);
      });
      return id;
    } catch (error) {
      this.#drop(id);
      throw error;
    }
  }

  /** A watch that has failed says so once its earlier events are taken. */
  async take(sandbox: string, id: string, roundTrip: () => Promise<unknown>): Promise<Change[]> {
    const watcher = this.#find(sandbox, id);
    await catchUp(watcher, roundTrip);
    if (watcher.failure && watcher.changes.length === 0) throw watcher.failure;
    watcher.idle.refresh();
    watcher.bytes = 0;
    watcher.onTaken?.();
    return watcher.changes.splice(0);
  }

  remove(sandbox: string, id: string): void {
    this.#find(sandbox, id);
    this.#drop(id);
  }

  close(): void {
    for (const id of this.#all.keys()) this.#drop(id);
  }

  #find(sandbox: string, id: string): Watcher {
    const watcher = this.#all.get(id);
    if (watcher?.sandbox === sandbox) return watcher;
    const causes = 'A pause, a restart of the gateway or an hour without a poll ends one';
    throw new ApiError(404, `There is no such watcher. ${causes}. Watch the directory again.`);
  }

  #drop(id: string): void {
    const watcher = this.#all.get(id);
    this.#all.delete(id);
    clearTimeout(watcher?.idle);
    watcher?.stop.abort();
    watcher?.onTaken?.();
  }
}

/** Clients write and then poll once, when the write's events can still be on their way from the guest. */
async function catchUp(watcher: Watcher, roundTrip: () => Promise<unknown>): Promise<void> {
  for (let round = 0, quiet = 0; round < maxRounds && quiet < quietRounds && !watcher.failure; round++) {
    const before = watcher.changes.length;
    await roundTrip();
    quiet = watcher.changes.length === before ? quiet + 1 : 0;
  }
}

async function collect(watcher: Watcher, changes: AsyncIterable<Change>): Promise<void> {
  for await (const change of changes) {
    watcher.changes.push(change);
    const {
      name = '',
      entry: { path = '', symlinkTarget = '', owner = '', group = '', metadata = {} } = {},
    } = change;
    watcher.bytes +=
      bytesPerChange + (name + path + symlinkTarget + owner + group + JSON.stringify(metadata)).length;
    if (watcher.bytes < maxHeldBytes || watcher.stop.signal.aborted) continue;
    const taken = deferred();
    watcher.onTaken = taken.resolve;
    await taken.promise;
  }
}
