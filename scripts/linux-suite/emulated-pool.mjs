// Vitest stays on the outer machine, where it compiles and reports at full speed. Only its worker is emulated.
import { EventEmitter, once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { startEmulated } from './emulated-host.mjs';
import { receiveMessages, sendMessage } from './messages.mjs';

const name = 'emulated-host';
const workerPath = fileURLToPath(new URL('emulated-worker.mjs', import.meta.url));

/** @type {import('vitest/node').PoolRunnerInitializer} */
export const emulatedPool = { name, createPoolWorker: (options) => new EmulatedWorker(options) };

class EmulatedWorker extends EventEmitter {
  name = name;
  #options;
  /** @type {import('./emulated-host.mjs').EmulatedCommand | undefined} */
  #command;

  /** @param {import('vitest/node').PoolOptions} options */
  constructor(options) {
    super();
    this.#options = options;
  }

  async start() {
    const { execArgv, env } = this.#options;
    const command = await startEmulated([process.execPath, ...execArgv, workerPath], env);
    this.#command = command;
    receiveMessages(command.channel, this);
    // Vitest allows more time for this call than for the worker's first reply.
    await Promise.race([once(this, 'message'), command.status.then(failedToStart)]);
    command.status.then(
      () => this.emit('exit'),
      (error) => this.#command && this.emit('error', error),
    );
  }

  async stop() {
    const command = this.#command;
    this.#command = undefined;
    await command?.close();
  }

  /** @param {unknown} message */
  send(message) {
    if (this.#command) sendMessage(this.#command.channel, message);
  }

  /** @param {unknown} message */
  deserialize(message) {
    return message;
  }
}

/** @param {number} status */
function failedToStart(status) {
  throw new Error(`Vitest's worker ended with status ${status} before it was ready.`);
}
