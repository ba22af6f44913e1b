// The daemon in this process, and the gateway in another.
import { once } from 'node:events';
import { type AddressInfo, createServer, isIPv6, type Server } from 'node:net';
import { reporting } from '../../base/diagnostics.js';
import { hasCode, rethrow, VmforkError } from '../../base/errors.js';
import { abortable, deferred, ended } from '../../base/waiting.js';
import { DaemonClient } from '../../daemon/client.js';
import { Daemon } from '../../daemon/daemon.js';
import { daemonPaths } from '../../daemon/paths.js';
import type { DaemonSettings } from '../../daemon/settings.js';
import { Cgroups } from '../../firecracker/cgroups.js';
import type { Fleet } from '../../fleet/fleet.js';
import type { FleetSettings } from '../../fleet/settings.js';
import type { GatewaySettings } from '../settings.js';
import { GatewayProcess } from './gateway-process.js';
import { keepHeapFlat } from './heap.js';
import { openLog } from './log.js';
import { storedApiKey, storedSecret } from './secrets.js';

export interface ServeOptions {
  host: string;
  port: number;
  daemon: DaemonSettings;
  fleet?: FleetSettings;
  /** Without `apiKey`, the store's or the fleet's is used. */
  gateway: Omit<Partial<GatewaySettings>, 'dir' | 'secret'>;
  onReady(access: { url: string; apiKey: string }): Promise<void>;
  /** Ends the service in good order. */
  signal: AbortSignal;
}

/** Resolves once every sandbox is suspended, with whether it was the signal that ended it. */
export async function serve(options: ServeOptions): Promise<boolean> {
  const { signal } = options;
  const { dir } = options.daemon;
  const log = openLog('daemon', options.gateway.logLevel);
  const daemon = await openDaemon(options.daemon);
  // The VMs die with this process, so they are saved even after a fault in it.
  const crashed = deferred();
  process.on('uncaughtException', (error) => {
    log.fatal({ stack: error.stack }, 'The daemon met a fault');
    crashed.resolve();
  });
  let fleet: Fleet | undefined;
  try {
    // One machine loads no PostgreSQL package.
    fleet =
      options.fleet &&
      (await (await import('../../fleet/fleet.js')).Fleet.join(daemon.manager, options.fleet, log));
    const apiKey =
      options.gateway.apiKey ?? (fleet ? `e2b_${await fleet.secret('api-key')}` : await storedApiKey(dir));
    const secret = await (fleet?.secret('tokens') ?? storedSecret(dir));
    const settings = { ...options.gateway, dir, apiKey, secret, isFleet: fleet !== undefined };
    const listener = await listen(options);
    const address = listener.address() as AddressInfo;
    await using gateway = new GatewayProcess(settings, listener, log);
    await abortable(gateway.started, signal);
    keepHeapFlat();
    const url = urlOf(address, options);
    if (!settings.tls && !/^(::ffff:)?127\.|^::1$/.test(address.address)) {
      log.warn(
        'Other machines can connect, and the key travels as plain text. Give --tls-cert and --tls-key.',
      );
    }
    const { jailer = false, limits = false } = options.daemon;
    log.info({ url, dir, jailer, limits }, 'Serving');
    await options.onReady({ url, apiKey });
    await ended(abortable(Promise.race([daemon.left, crashed.promise]), signal));
    log[signal.aborted ? 'info' : 'error'](`Stopping, and ${fleet ? 'moving' : 'suspending'} every sandbox`);
    await fleet?.drain().catch(reporting('draining this host'));
  } finally {
    await fleet?.leave();
    daemon.leave();
    await daemon.left;
  }
  log.info('Stopped');
  return signal.aborted;
}

async function openDaemon(settings: DaemonSettings): Promise<Daemon> {
  if (settings.limits) await tryLimits().catch(adding('To serve without limits, give --no-limits.'));
  const daemon = await Daemon.open({ ...settings, stays: true }).catch((error) =>
    error.tool === 'jailer' ? adding('To serve without it, give --no-jailer.')(error) : rethrow(error),
  );
  if (daemon) return daemon;
  using client = new DaemonClient(daemonPaths(settings.dir).socket);
  const { pid } = await client.call('health', {}, { signal: AbortSignal.timeout(10_000) });
  const message = `A daemon serves ${settings.dir} already. End it with "kill ${pid}", which suspends its VMs, or use another --dir.`;
  throw new VmforkError('ALREADY_EXISTS', message, { pid });
}

/** A host makes its first cgroup with its first VM, which is too late for whoever starts the service. */
async function tryLimits(): Promise<void> {
  await using cgroups = new Cgroups();
  await cgroups.create({ cpus: 1, memoryMiB: 128, processes: 64 });
}

function adding(remedy: string): (error: VmforkError) => never {
  return (cause) => {
    throw new VmforkError(cause.code, `${cause.message} ${remedy}`, { cause });
  };
}

async function listen({ host, port }: ServeOptions): Promise<Server> {
  const listener = createServer({ pauseOnConnect: true, noDelay: true });
  await once(listener.listen({ host, port, backlog: 4096 }), 'listening').catch((cause: Error) => {
    if (hasCode(cause, 'EADDRINUSE', 'EACCES')) {
      const [code, why] = hasCode(cause, 'EACCES')
        ? (['PERMISSION_DENIED', 'needs root'] as const)
        : (['ALREADY_EXISTS', 'is in use'] as const);
      throw new VmforkError(code, `Port ${port} of ${host} ${why}. Give another --port.`, { cause });
    }
    throw new TypeError(
      `Cannot listen on ${host} (${cause.message}). Give --host an address of this machine.`,
    );
  });
  return listener.on('error', reporting('accepting a connection'));
}

/** A certificate is for a name, so the one that was given is kept. */
function urlOf({ address, port }: AddressInfo, { host, gateway: { tls, domain } }: ServeOptions): string {
  const isEveryAddress = address === '0.0.0.0' || address === '::';
  const name = isEveryAddress ? (domain?.replace(/:\d+$/, '') ?? '127.0.0.1') : host;
  return `${tls ? 'https' : 'http'}://${isIPv6(name) ? `[${name}]` : name}:${port}`;
}
