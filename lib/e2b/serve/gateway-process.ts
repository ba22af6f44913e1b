import { type ChildProcess, fork } from 'node:child_process';
import type { Server, Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import type { Logger } from 'pino';
import { reviveError, VmforkError } from '../../base/errors.js';
import { deferred, ended } from '../../base/waiting.js';
import type { GatewaySettings } from '../settings.js';
import type { FromGateway, ToGateway } from './messages.js';

const main = fileURLToPath(new URL('./gateway-main.js', import.meta.url));
const firstDelayMs = 100;
/** A gateway that has lasted this long also counts as sound. */
const maxDelayMs = 10_000;
const killAfterMs = 10_000;
const maxWaiting = 1024;

/**
 * Keeps a gateway running. Both processes hold the listening socket, so the port outlasts a crash.
 * The connections that this one happens to accept are passed on, as soon as there is a gateway.
 */
export class GatewayProcess implements AsyncDisposable {
  /** Rejects if the first gateway fails to start, which another try would not mend. */
  readonly started: Promise<void>;
  readonly #settings: GatewaySettings;
  readonly #listener: Server;
  readonly #log: Logger;
  readonly #stop = new AbortController();
  readonly #waiting: Socket[] = [];
  readonly #done: Promise<void>;
  #ready: ChildProcess | undefined;

  /** `listener` must have `pauseOnConnect`. */
  constructor(settings: GatewaySettings, listener: Server, log: Logger) {
    this.#settings = settings;
    this.#listener = listener.on('connection', (socket) => this.#pass(socket.on('error', () => {})));
    this.#log = log;
    const { started, exited } = this.#spawn();
    this.started = started;
    this.#done = started.then(
      () => this.#restartAfter(exited),
      () => ended(exited),
    );
  }

  async close(): Promise<void> {
    this.#stop.abort();
    this.#listener.close();
    for (const socket of this.#waiting.splice(0)) socket.destroy();
    await this.#done;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #restartAfter(first: Promise<string>): Promise<void> {
    const { signal } = this.#stop;
    for (let [exited, delayMs] = [first, firstDelayMs]; ; delayMs = Math.min(2 * delayMs, maxDelayMs)) {
      const since = performance.now();
      const cause = await exited;
      if (signal.aborted) return;
      if (performance.now() - since > maxDelayMs) delayMs = firstDelayMs;
      this.#log.error({ cause, delayMs }, 'The gateway ended, and will be started again');
      await ended(sleep(delayMs, undefined, { signal }));
      if (signal.aborted) return;
      const next = this.#spawn();
      next.started.catch((error: Error) => signal.aborted || this.#log.error(error.message));
      exited = next.exited;
    }
  }

  #spawn(): { started: Promise<void>; exited: Promise<string> } {
    const [started, exited, { signal }] = [deferred(), deferred<string>(), this.#stop];
    // In a group of its own, since Ctrl-C would otherwise look like a crash.
    const child = fork(main, [], { stdio: ['ignore', 2, 2, 'ipc'], detached: true, execArgv: [] });
    const stop = (): void => {
      child.kill('SIGTERM');
      setTimeout(() => child.kill('SIGKILL'), killAfterMs).unref();
    };
    const end = (cause: string): void => {
      signal.removeEventListener('abort', stop);
      if (this.#ready === child) this.#ready = undefined;
      started.reject(
        new VmforkError('SYSTEM_ERROR', `The gateway ended as it started (${cause}). See its log.`),
      );
      exited.resolve(cause);
    };
    signal.addEventListener('abort', stop);
    child.once('exit', (code, name) => end(name ?? `exit status ${code}`));
    child.on('error', (error) => child.pid === undefined && end(error.message));
    child.once('message', ({ error }: FromGateway) => {
      if (error) return started.reject(reviveError(error));
      this.#ready = child;
      this.#log.info({ gatewayPid: child.pid }, 'The gateway is ready');
      for (const socket of this.#waiting.splice(0)) this.#pass(socket);
      started.resolve();
    });
    if (child.connected) child.send({ settings: this.#settings } satisfies ToGateway, this.#listener);
    return { started: started.promise, exited: exited.promise };
  }

  #pass(socket: Socket): void {
    if (this.#ready?.connected) {
      this.#ready.send('connection' satisfies ToGateway, socket, (error) => error && socket.destroy());
    } else if (this.#waiting.length < maxWaiting) this.#waiting.push(socket);
    else socket.destroy();
  }
}
