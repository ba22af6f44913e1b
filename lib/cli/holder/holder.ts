import { once } from 'node:events';
import { type FileHandle, mkdir, open, rm, stat } from 'node:fs/promises';
import { createServer, type Server } from 'node:net';
import { basename } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { reporting } from '../../base/diagnostics.js';
import { hasCode, unless, VmforkError } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { Scope } from '../../base/scope.js';
import { connectUnix } from '../../base/unix-socket.js';
import { deferred, withTimeout } from '../../base/waiting.js';
import { version } from '../version.js';
import { Call } from './call.js';
import { Channel } from './channel.js';
import { operations } from './operations.js';
import { checkIsPrivate, type HolderPaths, holderPaths, lockTimeoutMs } from './paths.js';
import type { VmManager } from './vm-manager.js';

/** Long enough for a script's next command to find it still there. */
const lingerMs = 2000;
/** The command that started it may be slow to connect. */
const firstLingerMs = 10_000;
const lookoutMs = 1000;
/** A command calls as soon as it is greeted. */
const callTimeoutMs = 60_000;
/** When the holder leaves: how long cancelled calls may delay the suspensions, and then its end. */
const undoGraceMs = 2000;
const undoTimeoutMs = 30_000;

/** Serves VMs on its store's socket, until it is idle or told to leave. */
export class Holder {
  readonly left: Promise<void>;
  readonly #manager: VmManager;
  readonly #server: Server = createServer((socket) =>
    this.#connections.background('serving a command', this.#serve(new Channel(socket))),
  );
  readonly #channels = new Set<Channel>();
  readonly #calls = new Set<Call>();
  /** Each lasts until its command has hung up. */
  readonly #connections = new Scope('holder');
  readonly #operations = new Scope('holder');
  readonly #leaving = deferred();
  #isLeaving = false;
  #isStoreGone = false;
  #idle: NodeJS.Timeout | undefined;

  private constructor(manager: VmManager, lock: Handle<'lock'>, directory: FileHandle) {
    this.#manager = manager;
    this.left = this.#leaving.promise
      .then(() => this.#windDown())
      .finally(() => directory.close().finally(() => native().drop(lock)));
    manager.onDeparture = () => this.#leaveIfIdle(lingerMs);
  }

  /** Gives nothing if the store has a holder already. */
  static async open(manager: VmManager): Promise<Holder | undefined> {
    const paths = holderPaths(manager.store.dir);
    await mkdir(paths.dir, { mode: 0o700 }).catch(unless('EEXIST'));
    await checkIsPrivate(paths);
    const lock = await lockUnlessServed(paths);
    if (!lock) return undefined;
    await rm(paths.socket, { force: true });
    // A socket's path may have only 107 bytes, and the store's can be longer.
    const directory = await open(paths.dir, 'r');
    const holder = new Holder(manager, lock, directory);
    const path = `/proc/self/fd/${directory.fd}/${basename(paths.socket)}`;
    await once(holder.#server.listen({ path, backlog: 4096 }), 'listening');
    holder.#server.on('error', reporting('accepting a command'));
    holder.#leaveIfIdle(firstLingerMs);
    holder.#leaveIfUnreachable(paths, directory).catch(reporting("watching the holder's socket"));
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
    try {
      void channel.send({ type: 'hello', version, pid: process.pid });
      const silence = (): string => 'A command connected, and asked for nothing.';
      const [request] = (await withTimeout(channel.receive(), callTimeoutMs, silence)) ?? [];
      if (request?.type === 'call') await this.#answer(channel, request.name, request.args);
    } finally {
      channel.close();
      this.#channels.delete(channel);
      this.#leaveIfIdle(lingerMs);
    }
  }

  async #answer(channel: Channel, name: string, args: unknown): Promise<void> {
    const call = new Call(this.#manager, channel);
    if (this.#isLeaving) call.cancel(leavingError());
    this.#calls.add(call);
    const operation = operations[name as keyof typeof operations];
    const outcome = this.#operations.finish(() => call.perform(() => operation(call, args as never)));
    // The command hangs up first: one that wrote to a closed socket would lose the reply that it has not read.
    await Promise.all([call.listen(), outcome.then((message) => channel.send(message))]).finally(() =>
      this.#calls.delete(call),
    );
  }

  #leaveIfIdle(afterMs: number): void {
    clearTimeout(this.#idle);
    if (this.#isLeaving) return;
    this.#idle = setTimeout(() => {
      if (this.#channels.size === 0 && this.#manager.running().length === 0) this.leave();
    }, afterMs);
  }

  /** Otherwise removing the store would leave VMs running that no command can find. */
  async #leaveIfUnreachable(paths: HolderPaths, directory: FileHandle): Promise<void> {
    const { ino } = await directory.stat();
    const isMissing = (error: unknown): boolean => hasCode(error, 'ENOENT', 'ENOTDIR');
    while (!this.#isLeaving) {
      const isReplaced = await stat(paths.dir).then((now) => now.ino !== ino, isMissing);
      if (isReplaced || (await stat(paths.socket).then(() => false, isMissing))) {
        this.#isStoreGone = await stat(this.#manager.store.dir).then(() => false, isMissing);
        return this.leave();
      }
      await sleep(lookoutMs, undefined, { ref: false });
    }
  }

  async #windDown(): Promise<void> {
    const manager = this.#manager;
    clearTimeout(this.#idle);
    for (const call of this.#calls) call.cancel(leavingError());
    // This also removes the socket. The next holder waits for the lock, and so finds every VM suspended.
    this.#server.close();
    manager.continueAll();
    // A call on a VM that hangs must not keep the others from being saved. A late one may still wake a VM.
    for (const patienceMs of [undoGraceMs, undoTimeoutMs]) {
      await waitAtMost(this.#operations.idle(), patienceMs);
      if (!this.#isStoreGone) await manager.suspendAll();
    }
    await manager.close();
    await waitAtMost(this.#connections.idle(), lingerMs);
    for (const channel of this.#channels) channel.close();
  }
}

function waitAtMost(work: Promise<void>, ms: number): Promise<void> {
  return withTimeout(work, ms, () => '').catch(unless('TIMEOUT'));
}

async function lockUnlessServed({ dir, socket }: HolderPaths): Promise<Handle<'lock'> | undefined> {
  for (const deadline = performance.now() + lockTimeoutMs; performance.now() < deadline; await sleep(25)) {
    const lock = await native().tryLock(dir, false);
    if (lock) return lock;
    const absent = unless('ENOENT', 'ECONNREFUSED', 'ECONNRESET', 'EAGAIN');
    if ((await connectUnix(socket).catch(absent))?.destroy()) return undefined;
  }
  const message = `An earlier holder has not left ${dir} within ${lockTimeoutMs} ms. It may still be suspending VMs; try again, or end it.`;
  throw new VmforkError('TIMEOUT', message, { timeoutMs: lockTimeoutMs });
}

function leavingError(): VmforkError {
  const message = 'The holder was told to stop, and suspends its VMs. Wake them with "vmfork start --all".';
  return new VmforkError('CLOSED', message);
}
