import { fstatSync } from 'node:fs';
import { access, readFile } from 'node:fs/promises';
import { hostname } from 'node:os';
import { resolve } from 'node:path';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { rethrow, VmforkError } from '../../base/errors.js';
import type { GatewaySettings } from '../../e2b/settings.js';
import type { FleetSettings } from '../../fleet/settings.js';
import { action, type Context, examples } from '../context.js';
import { exitCodes } from '../failures.js';
import { integerFrom, parseDuration, parseMiB, parseName } from '../values.js';

interface ServeFlags {
  port: number;
  host: string;
  domain?: string;
  tlsCert?: string;
  tlsKey?: string;
  kernel?: string;
  image?: Record<string, string>;
  pool?: number;
  jailer: boolean;
  limits: boolean;
  logLevel: string;
  database?: string;
  remote?: string;
  advertise?: string;
  peerPort?: number;
  name?: string;
  capacity?: number;
  lease?: number;
}

const minLeaseMs = 1000;

export function addServe(program: Command): void {
  const levels = ['debug', 'info', 'warn', 'error'];
  program
    .command('serve')
    .description("serve sandboxes to E2B's SDKs and to Python, until it is stopped")
    .option('--port <port>', 'the port, or 0 for any that is free', integerFrom(0, 65_535), 8420)
    .option('--host <address>', 'the address to listen on', parseHost, '127.0.0.1')
    .option('--domain <name>', "a sandbox's port is then PORT-ID.name (default: localhost)", parseDomain)
    .option('--tls-cert <file>', 'a certificate chain in PEM, for HTTPS and HTTP/2')
    .option('--tls-key <file>', 'its private key')
    .option('--kernel <path>', 'the guest kernel for builds (default: as for build)')
    .option(
      '--image <name=path>',
      'a local root or archive for templates to start from; repeatable',
      collectImage,
    )
    .option('--pool <count>', 'idle Firecracker processes to keep ready (default: 16)', integerFrom(0, 1000))
    .option('--no-jailer', 'as root, run VMs without the jailer')
    .option('--no-limits', 'as root, run VMs without cgroup limits')
    .option('--database <url>', 'join the fleet of this PostgreSQL database (default: VMFORK_DATABASE)')
    .option('--remote <url>', 'the bucket, as s3://bucket/prefix (default: VMFORK_REMOTE)')
    .option('--advertise <address>', "in a fleet, this machine's address for other hosts", parseHost)
    .option('--peer-port <port>', 'the port for other hosts (default: 8421)', integerFrom(0, 65_535))
    .option('--name <name>', "its name in the fleet (default: the machine's)", parseName)
    .option(
      '--capacity <size>',
      "the most memory to promise sandboxes (default: 4 times the machine's)",
      parseMiB,
    )
    .option(
      '--lease <duration>',
      'how long a host may be silent until it is dead (default: 15s)',
      parseDuration,
    )
    .addOption(new Option('--log-level <level>', 'the least that is logged').choices(levels).default('info'))
    .addHelpText(
      'after',
      examples(
        'vmfork serve',
        'vmfork serve --image debian=./debian.tar',
        'vmfork serve --host :: --port 443 --domain box.example.com --tls-cert chain.pem --tls-key key.pem',
        'vmfork serve --host :: --advertise 10.0.0.5 --database postgres://db/vmfork --remote s3://bucket/fleet',
      ),
    )
    .action(action(runServer));
}

async function runServer({ dir, firecracker, output, signal }: Context, flags: ServeFlags): Promise<number> {
  const { host, port, pool, domain, logLevel, image: images = {} } = flags;
  const { apiKeyPath, keyPattern } = await import('../../e2b/serve/secrets.js');
  const givenKey = process.env.VMFORK_API_KEY || undefined;
  // No program that the server runs needs it.
  delete process.env.VMFORK_API_KEY;
  if (givenKey !== undefined && !keyPattern.test(givenKey)) {
    throw new TypeError(
      'VMFORK_API_KEY must have 16 to 256 ASCII characters and no spaces. Unset it to have one made.',
    );
  }
  const fleet = fleetOf(flags);
  // The daemon opens its hosts with the bucket of its environment.
  if (flags.remote !== undefined) process.env.VMFORK_REMOTE = flags.remote;
  const tls = await readTls(flags);
  const kernel = flags.kernel === undefined ? undefined : resolve(flags.kernel);
  for (const path of [kernel ?? [], Object.values(images)].flat()) await access(path).catch(rethrow);

  function onReady({ url, apiKey }: { url: string; apiKey: string }): Promise<void> {
    const urls = { E2B_API_URL: url, E2B_SANDBOX_URL: url };
    const lines = (key: string): string[] => [
      ...Object.entries(urls).map(([name, value]) => `export ${name}=${shellWord(value)}`),
      `export E2B_API_KEY=${key}`,
    ];
    if (givenKey) return output.result(urls, lines('"$VMFORK_API_KEY"'));
    if (fleet && goesToJournal()) return output.result(urls, lines('"$VMFORK_API_KEY"'));
    if (goesToJournal()) return output.result(urls, lines(`"$(cat ${shellWord(apiKeyPath(dir))})"`));
    return output.result({ ...urls, E2B_API_KEY: apiKey }, lines(shellWord(apiKey)));
  }

  const { serve } = await import('../../e2b/serve/serve.js');
  const isRoot = process.geteuid?.() === 0;
  const wasAsked = await serve({
    ...{ host, port, fleet, onReady, signal },
    daemon: {
      dir,
      firecracker,
      kernel,
      pool,
      jailer: isRoot && flags.jailer,
      limits: isRoot && flags.limits,
    },
    gateway: { apiKey: givenKey, domain, tls, images, logLevel },
  });
  return wasAsked ? 0 : exitCodes.failed;
}

function fleetOf(flags: ServeFlags): FleetSettings | undefined {
  const { advertise, peerPort, name, capacity, lease } = flags;
  const database = flags.database ?? (process.env.VMFORK_DATABASE || undefined);
  // It may hold a password.
  delete process.env.VMFORK_DATABASE;
  if (database === undefined) {
    if ([advertise, peerPort, name, capacity, lease].every((flag) => flag === undefined)) return undefined;
    throw new TypeError(
      '--advertise, --peer-port, --name, --capacity and --lease are for a fleet. Give --database.',
    );
  }
  if (!/^postgres(ql)?:\/\//.test(database))
    throw new TypeError('--database must be a URL, such as postgres://user@host/vmfork.');
  if (!(flags.remote ?? process.env.VMFORK_REMOTE))
    throw new TypeError('A fleet keeps its snapshots in a bucket. Give --remote s3://bucket/prefix.');
  const address = advertise ?? flags.host;
  if (address === '::' || address === '0.0.0.0')
    throw new TypeError('Other hosts need one address for this machine. Give it with --advertise.');
  const leaseMs = lease ?? 15_000;
  if (leaseMs < minLeaseMs) throw new RangeError('--lease must be at least 1s.');
  return {
    database,
    address,
    port: peerPort ?? 8421,
    name: name ?? hostname(),
    capacityMiB: capacity,
    leaseMs,
  };
}

async function readTls({ tlsCert, tlsKey }: ServeFlags): Promise<GatewaySettings['tls']> {
  if (tlsCert === undefined && tlsKey === undefined) return undefined;
  if (!tlsCert || !tlsKey) throw new TypeError('--tls-cert and --tls-key go together. Give both.');
  const read = (path: string): Promise<string> => readFile(path, 'utf8').catch(rethrow);
  const tls = { cert: await read(tlsCert), key: await read(tlsKey) };
  const { createPrivateKey, X509Certificate } = await import('node:crypto');
  let why = 'they do not belong together';
  try {
    if (new X509Certificate(tls.cert).checkPrivateKey(createPrivateKey(tls.key))) return tls;
  } catch (error) {
    why = (error as Error).message;
  }
  const message = `${tlsCert} and ${tlsKey} cannot be used (${why}). Give a certificate and its key in PEM, without a passphrase.`;
  throw new VmforkError('INVALID_FILE', message);
}

/** A desktop's terminal may inherit the variable, so systemd has it name the stream. */
function goesToJournal(): boolean {
  const { dev, ino } = fstatSync(1, { bigint: true });
  const { JOURNAL_STREAM, SYSTEMD_EXEC_PID } = process.env;
  return JOURNAL_STREAM === `${dev}:${ino}` || SYSTEMD_EXEC_PID === String(process.pid);
}

function shellWord(text: string): string {
  return /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** Node takes an empty one for every address. */
function parseHost(text: string): string {
  const host = text.trim().replace(/^\[(.*)\]$/, '$1');
  if (host) return host;
  throw new InvalidArgumentError('Give an address, such as 127.0.0.1, or :: for all.');
}

function parseDomain(text: string): string {
  if (/^[a-z0-9][a-z0-9.-]{0,199}(:\d{1,5})?$/i.test(text)) return text.toLowerCase();
  throw new InvalidArgumentError(
    'Give a host name, and a port if it is not 443, such as box.example.com:8420.',
  );
}

function collectImage(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const [, name, path] = /^([^=\s]+)=(.+)$/s.exec(text) ?? [];
  if (name && path) return { ...earlier, [name]: resolve(path) };
  throw new InvalidArgumentError('Write it as name=path.');
}
