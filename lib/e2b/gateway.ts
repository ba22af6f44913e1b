import type { Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import type { DestinationStream } from 'pino';
import { rethrow } from '../base/errors.js';
import { DaemonClient } from '../daemon/client.js';
import { daemonPaths } from '../daemon/paths.js';
import { Dispatcher } from './dispatcher.js';
import { defaultLimits } from './limits.js';
import { type Address, Listener } from './listener.js';
import { createLog } from './log.js';
import { Sandboxes } from './sandboxes.js';
import type { GatewaySettings } from './settings.js';
import { Streams } from './streams.js';
import { Tokens } from './tokens.js';

export interface Gateway {
  port: number;
  /** Serves a connection that another process accepted on the same port. */
  accept(socket: Socket): void;
  /** Cuts its streams. Sandboxes and their commands run on. */
  close(): Promise<void>;
}

/** How long a create or a pause that is under way may delay the end. */
const graceMs = 2000;

/**
 * Serves E2B's API for the daemon of `settings.dir`. A server that listens already is taken over before this
 * returns its promise, so no connection is missed. The log goes to stderr by default.
 */
export async function startGateway(
  settings: GatewaySettings,
  address: Address,
  logTo?: DestinationStream,
): Promise<Gateway> {
  const limits = { ...defaultLimits, ...settings.limits };
  const log = createLog(settings.logLevel, logTo);
  const tokens = new Tokens(settings);
  const listener = new Listener(settings.tls, limits);
  const daemon = new DaemonClient(daemonPaths(settings.dir)[settings.isFleet ? 'fleetSocket' : 'socket']);
  const dispatcher = new Dispatcher({
    ...{ settings, limits, log, tokens, daemon },
    sandboxes: new Sandboxes(daemon),
    streams: new Streams(limits),
  });
  listener.server.on('request', dispatcher.onRequest).on('upgrade', dispatcher.onUpgrade);

  const finishCalls = async (): Promise<void> => {
    for (const end = performance.now() + graceMs; dispatcher.isBusy && performance.now() < end; )
      await sleep(10);
  };
  let closing: Promise<void> | undefined;
  const close = (): Promise<void> =>
    (closing ??= listener
      .close(finishCalls())
      .then(() => dispatcher.close())
      .finally(() => daemon.close()));
  try {
    const [port] = await Promise.all([listener.listen(address), dispatcher.ready]);
    listener.server.on('error', (err) => log.error({ err }, 'Accepting a client failed'));
    return { port, close, accept: (socket) => void listener.server.emit('connection', socket) };
  } catch (error) {
    await close();
    return rethrow(error);
  }
}
