import { once } from 'node:events';
import { type FileHandle, mkdir, open, rm, stat } from 'node:fs/promises';
import type { Server } from 'node:http';
import type { Socket } from 'node:net';
import { basename } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connectionsOf } from '../base/connections.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, unless, VmforkError } from '../base/errors.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { connectUnix } from '../base/unix-socket.js';
import { deferred, withTimeout } from '../base/waiting.js';
import { Store } from '../index.js';
import { checkIsPrivate, type DaemonPaths, daemonPaths, lockTimeoutMs } from './paths.js';
import { ApiServer } from './server.js';
import type { DaemonSettings } from './settings.js';
import { VmManager } from './vm-manager.js';

/** Long enough for a script's next command to find it still there. */
const lingerMs = 2000;
/** The command that started it may be slow to connect. */
const firstLingerMs = 10_000;
const lookoutMs = 1000;
/** When the daemon leaves: how long cancelled calls may delay the suspensions, and then its end. */
const undoGraceMs = 2000;
const undoTimeoutMs = 30_000;

/** Serves VMs on its store's socket, until it is idle or told to leave. */
export class Daemon {
  readonly left: Promise<void>;
  readonly manager: VmManager;
  readonly #api: ApiServer;
  readonly #server: Server;
  readonly #connections: ReadonlySet<Socket>;
  readonly #leaving = deferred();
  #isLeaving = false;
  #isStoreGone = false;
  #idle: NodeJS.Timeout | undefined;

  private constructor(manager: VmManager, api: ApiServer, server: Server, release: () => Promise<void>) {
    this.manager = manager;
    this.#api = api;
    this.#server = server;
    this.#connections = connectionsOf(server);
    server.on('connection', (socket) => socket.once('close', () => this.#leaveIfIdle(lingerMs)));
    this.left = this.#leaving.promise.then(() => this.#windDown()).finally(release);
    manager.onDeparture = () => this.#leaveIfIdle(lingerMs);
  }

  /** Gives nothing if the store has a daemon already. One that `stays` fails here if it could start no VM. */
  static async open(settings: DaemonSettings): Promise<Daemon | undefined> {
    const manager = new VmManager(await Store.open({ dir: settings.dir }), settings);
    const paths = daemonPaths(manager.store.dir);
    let lock: Handle<'lock'> | undefined;
    let directory: FileHandle | undefined;
    const release = async (): Promise<void> => {
      await manager.close().finally(() => directory?.close());
      if (lock) native().drop(lock);
    };
    try {
      await mkdir(paths.dir, { mode: 0o700 }).catch(unless('EEXIST'));
      await checkIsPrivate(paths);
      lock = await lockUnlessServed(paths);
      if (!lock) return void (await release());
      if (settings.stays) await manager.hosts.for(undefined);
      await manager.resumeDeadlines();
      await rm(paths.socket, { force: true });
      // A socket's path may have only 107 bytes, and the store's can be longer.
      directory = await open(paths.dir, 'r');
      const api = new ApiServer(manager);
      const server = await api.ready();
      const daemon = new Daemon(manager, api, server, release);
      await once(
        server.listen({ path: `/proc/self/fd/${directory.fd}/${basename(paths.socket)}`, backlog: 4096 }),
        'listening',
      );
      server.on('error', reporting('accepting a client'));
      daemon.#leaveIfIdle(firstLingerMs);
      daemon.#leaveIfUnreachable(paths, directory).catch(reporting("watching the daemon's socket"));
      return daemon;
    } catch (error) {
      await release();
      throw error;
    }
  }

  /** Cancels what clients are doing, and suspends the VMs. */
  leave(): void {
    this.#isLeaving = true;
    this.#leaving.resolve();
  }

  #leaveIfIdle(afterMs: number): void {
    clearTimeout(this.#idle);
    if (this.#isLeaving || this.manager.settings.stays) return;
    this.#idle = setTimeout(() => {
      if (this.#connections.size === 0 && this.manager.running().length === 0) this.leave();
    }, afterMs);
  }

  /** Otherwise removing the store would leave VMs running that no command can find. */
  async #leaveIfUnreachable(paths: DaemonPaths, directory: FileHandle): Promise<void> {
    const { ino } = await directory.stat();
    const isMissing = (error: unknown): boolean => hasCode(error, 'ENOENT', 'ENOTDIR');
    while (!this.#isLeaving) {
      const isReplaced = await stat(paths.dir).then((now) => now.ino !== ino, isMissing);
      if (isReplaced || (await stat(paths.socket).then(() => false, isMissing))) {
        this.#isStoreGone = await stat(this.manager.store.dir).then(() => false, isMissing);
        return this.leave();
      }
      await sleep(lookoutMs, undefined, { ref: false });
    }
  }

  async #windDown(): Promise<void> {
    const manager = this.manager;
    clearTimeout(this.#idle);
    this.#api.cancelAll(leavingError());
    manager.terms.stopTimers();
    // This also removes the socket. The next daemon waits for the lock, and so finds every VM suspended.
    const closed = new Promise<void>((resolve) => this.#server.close(() => resolve()));
    manager.continueAll();
    // A call on a VM that hangs must not keep the others from being saved. A late one may still wake a VM.
    for (const patienceMs of [undoGraceMs, undoTimeoutMs]) {
      await waitAtMost(this.#api.idle(), patienceMs);
      if (!this.#isStoreGone) await manager.suspendAll();
    }
    this.#server.closeIdleConnections();
    await waitAtMost(closed, lingerMs);
    for (const socket of this.#connections) socket.destroy();
  }
}

function waitAtMost(work: Promise<void>, ms: number): Promise<void> {
  return withTimeout(work, ms, () => '').catch(unless('TIMEOUT'));
}

async function lockUnlessServed({ dir, socket }: DaemonPaths): Promise<Handle<'lock'> | undefined> {
  for (const deadline = performance.now() + lockTimeoutMs; performance.now() < deadline; await sleep(25)) {
    const lock = await native().tryLock(dir, false);
    if (lock) return lock;
    const absent = unless('ENOENT', 'ECONNREFUSED', 'ECONNRESET', 'EAGAIN');
    if ((await connectUnix(socket).catch(absent))?.destroy()) return undefined;
  }
  const message = `An earlier daemon has not left ${dir} within ${lockTimeoutMs} ms. It may still be suspending VMs; try again, or end it.`;
  throw new VmforkError('TIMEOUT', message, { timeoutMs: lockTimeoutMs });
}

function leavingError(): VmforkError {
  const message = 'The daemon was told to stop, and suspends its VMs. Wake them with "vmfork start --all".';
  return new VmforkError('CLOSED', message);
}
