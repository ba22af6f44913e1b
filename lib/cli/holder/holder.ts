import { once } from 'node:events';
import { type FileHandle, mkdir, open, rm, stat } from 'node:fs/promises';
import { createServer, type Server } from 'node:net';
import { basename } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, rethrow, VmforkError } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { connectUnix } from '../../base/unix-socket.js';
import { deferred, ignore, tracked } from '../../base/waiting.js';
import { version } from '../version.js';
import { Call } from './call.js';
import { Channel } from './channel.js';
import type { Fleet } from './fleet.js';
import { operations } from './operations.js';
import { checkIsPrivate, type Place, placeIn } from './place.js';

/** Long enough for a script's next command to find it still there. */
const lingerMs = 2000;
/** The command that started it may be slow to connect. */
const firstLingerMs = 10_000;
const lookoutMs = 1000;

/** Serves a fleet on its store's socket, until it is idle or told to leave. */
export class Holder {
  readonly left: Promise<void>;
  readonly #fleet: Fleet;
  readonly #server: Server = createServer((socket) => void this.#serve(new Channel(socket)));
  readonly #channels = new Set<Channel>();
  readonly #calls = new Map<Call, Promise<unknown>>();
  readonly #replies = new Set<Promise<unknown>>();
  readonly #leaving = deferred();
  #isLeaving = false;
  #isStoreGone = false;
  #idle: NodeJS.Timeout | undefined;

  private constructor(fleet: Fleet, lock: Handle<'lock'>, directory: FileHandle) {
    this.#fleet = fleet;
    this.left = this.#leaving.promise
      .then(() => this.#windDown())
      .finally(() => directory.close().finally(() => native().drop(lock)));
    fleet.onDeparture = () => this.#leaveIfIdle(lingerMs);
  }

  /** Gives nothing if the store has a holder already. */
  static async open(fleet: Fleet): Promise<Holder | undefined> {
    const place = placeIn(fleet.dir);
    await mkdir(place.dir, { mode: 0o700 }).catch((error) => hasCode(error, 'EEXIST') || rethrow(error));
    await checkIsPrivate(place);
    const lock = await lockUnlessServed(place);
    if (!lock) return undefined;
    await rm(place.socket, { force: true });
    // A socket's path may have only 107 bytes, and the store's can be longer.
    const directory = await open(place.dir, 'r');
    const holder = new Holder(fleet, lock, directory);
    const path = `/proc/self/fd/${directory.fd}/${basename(place.socket)}`;
    await once(holder.#server.listen({ path, backlog: 4096 }), 'listening');
    holder.#server.on('error', (error) => fleet.log(error.message));
    holder.#leaveIfIdle(firstLingerMs);
    holder.#leaveIfUnreachable(place, directory).catch(ignore);
    return holder;
  }

  /** Cancels what commands are doing, and suspends the VMs. */
  leave(): void {
    this.#isLeaving = true;
    this.#leaving.resolve();
  }

  async #serve(channel: Channel): Promise<void> {
    if (this.#isLeaving) return channel.close();
    this.#channels.add(channel);
    void channel.send({ type: 'hello', version, pid: process.pid });
    const [request] = (await channel.receive()) ?? [];
    if (request?.type === 'call') {
      const call = new Call(this.#fleet, channel);
      if (this.#isLeaving) call.cancel(leavingError());
      const operation = operations[request.name as keyof typeof operations];
      const outcome = call.perform(() => operation(call, request.args as never));
      this.#calls.set(call, outcome);
      const replied = outcome.then((message) => tracked(this.#replies, channel.send(message)));
      // The command hangs up first: one that wrote to a closed socket would lose the reply that it has not read.
      await Promise.all([call.listen(), replied]);
      this.#calls.delete(call);
    }
    channel.close();
    this.#channels.delete(channel);
    this.#leaveIfIdle(lingerMs);
  }

  #leaveIfIdle(afterMs: number): void {
    clearTimeout(this.#idle);
    if (this.#isLeaving) return;
    this.#idle = setTimeout(() => {
      if (this.#channels.size === 0 && this.#fleet.running().length === 0) this.leave();
    }, afterMs);
  }

  /** Otherwise removing the store would leave VMs running that no command can find. */
  async #leaveIfUnreachable(place: Place, directory: FileHandle): Promise<void> {
    const { ino } = await directory.stat();
    const isMissing = (error: unknown): boolean => hasCode(error, 'ENOENT', 'ENOTDIR');
    while (!this.#isLeaving) {
      const isReplaced = await stat(place.dir).then((now) => now.ino !== ino, isMissing);
      if (isReplaced || (await stat(place.socket).then(() => false, isMissing))) {
        this.#isStoreGone = await stat(this.#fleet.dir).then(() => false, isMissing);
        return this.leave();
      }
      await sleep(lookoutMs, undefined, { ref: false });
    }
  }

  async #windDown(): Promise<void> {
    clearTimeout(this.#idle);
    for (const call of this.#calls.keys()) call.cancel(leavingError());
    // This also removes the socket. The next holder waits for the lock, and so finds every VM suspended.
    this.#server.close();
    await Promise.all(this.#calls.values());
    if (!this.#isStoreGone) await this.#fleet.suspendAll();
    await this.#fleet.close();
    await Promise.race([Promise.all(this.#replies), sleep(lingerMs, undefined, { ref: false })]);
    for (const channel of this.#channels) channel.close();
  }
}

async function lockUnlessServed(place: Place): Promise<Handle<'lock'> | undefined> {
  for (;;) {
    const lock = await native().tryLock(place.dir, false);
    if (lock) return lock;
    if ((await connectUnix(place.socket).catch(ignore))?.destroy()) return undefined;
    await sleep(25);
  }
}

function leavingError(): VmforkError {
  const message = 'The holder was told to stop, and suspends its VMs. Wake them with "vmfork start --all".';
  return new VmforkError('CLOSED', message);
}
