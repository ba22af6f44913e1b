// A real S3 server on this machine, for the benchmarks and the tests.
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { type AddressInfo, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { RemoteOptions } from 'vmfork';
import { findOnPath } from '#lib/base/run-tool.js';
import { Bucket } from '#lib/remote/bucket.js';
import { checkRemote, type RemoteSettings } from '#lib/remote/options.js';

export interface RunningBucket extends AsyncDisposable {
  url: string;
  endpoint: string;
  /** With which a process uses it. */
  env: Record<string, string>;
  /** For a folder of its own. */
  options(prefix: string, more?: Partial<RemoteOptions>): RemoteOptions;
  /** Ends the server. `start` brings it back with its objects, on the same port. */
  stop(): Promise<void>;
  start(): Promise<void>;
}

const weed = await findOnPath('weed');
export const whyNoBucket: string | undefined = weed ? undefined : "SeaweedFS's weed is not on PATH";

const url = 's3://snapshots';
const credentials = { accessKeyId: 'test', secretAccessKey: 'test-secret' };
const services = ['master', 'volume', 'filer', 's3'];

/** Only its S3 port listens on `host`. */
export async function startBucket({
  host = '127.0.0.1',
  parent = tmpdir(),
  timeoutMs = 90_000,
} = {}): Promise<RunningBucket> {
  const dir = await mkdtemp(join(parent, 'vmfork-bucket-'));
  const identity = {
    name: 'test',
    actions: ['Admin'],
    credentials: [{ accessKey: credentials.accessKeyId, secretKey: credentials.secretAccessKey }],
  };
  await writeFile(join(dir, 's3.json'), JSON.stringify({ identities: [identity] }));
  const ports = await freePorts(2 * services.length);
  const endpoint = `http://${host}:${ports[2 * services.indexOf('s3')]}`;
  const args = [
    ...[
      '-logtostderr',
      'server',
      `-dir=${dir}`,
      '-ip=127.0.0.1',
      '-ip.bind=127.0.0.1',
      '-master.telemetry=false',
    ],
    ...['-s3', `-s3.config=${dir}/s3.json`, `-s3.ip.bind=${host}`, '-s3.port.iceberg=0'],
    ...[
      '-master.peers=none',
      '-volume.max=200',
      '-master.volumeSizeLimitMB=1024',
      '-volume.preStopSeconds=0',
    ],
    ...[`-filer.localSocket=${dir}/filer`, `-s3.localSocket=${dir}/s3`],
    ...services.flatMap((name, index) => [
      `-${name}.port=${ports[2 * index]}`,
      `-${name}.port.grpc=${ports[2 * index + 1]}`,
    ]),
  ];
  const options = (prefix: string, more?: Partial<RemoteOptions>): RemoteOptions => ({
    url: `${url}/${prefix}`,
    endpoint,
    region: 'us-east-1',
    credentials,
    ...more,
  });
  let server: ChildProcess | undefined;

  const stop = async (): Promise<void> => {
    if (server?.kill('SIGKILL')) await once(server, 'exit');
    server = undefined;
  };
  const start = async (): Promise<void> => {
    // It ends with this process, however that ends.
    const started = spawn('setpriv', ['--pdeathsig=KILL', weed as string, ...args], {
      cwd: dir,
      env: { HOME: dir, PATH: process.env.PATH },
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    server = started;
    let log = '';
    started.stderr.on('data', (chunk) => {
      log = (log + chunk).slice(-2000);
    });
    const signal = AbortSignal.timeout(timeoutMs);
    while (!(await takesWrites(options('', { timeoutMs: 2000 }), signal))) {
      if (signal.aborted || started.exitCode !== null) throw new Error(`SeaweedFS did not start:\n${log}`);
      await sleep(100);
    }
  };
  const dispose = (): Promise<void> => stop().then(() => rm(dir, { recursive: true, force: true }));
  await start().catch((error) => dispose().then(() => Promise.reject(error)));
  const env = {
    ...{
      VMFORK_REMOTE: url,
      AWS_ENDPOINT_URL: endpoint,
      AWS_ENDPOINT_URL_S3: endpoint,
      AWS_REGION: 'us-east-1',
    },
    ...{
      AWS_ACCESS_KEY_ID: credentials.accessKeyId,
      AWS_SECRET_ACCESS_KEY: credentials.secretAccessKey,
      AWS_SESSION_TOKEN: '',
    },
  };
  return { url, endpoint, env, options, stop, start, [Symbol.asyncDispose]: dispose };
}

/** The first write makes the bucket, and the second waits for its volumes, which takes 15 s. */
async function takesWrites(options: RemoteOptions, signal: AbortSignal): Promise<boolean> {
  const bucket = new Bucket(checkRemote(options) as RemoteSettings);
  return bucket
    .put('ready', Buffer.alloc(4096, 1), signal)
    .then(() => bucket.put('ready', Buffer.alloc(2 ** 16, 1), signal))
    .catch(() => false)
    .finally(() => bucket.close());
}

async function freePorts(count: number): Promise<number[]> {
  const servers = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'));
  await Promise.all(servers.map((server) => once(server, 'listening')));
  const ports = servers.map((server) => (server.address() as AddressInfo).port);
  await Promise.all(servers.map((server) => once(server.close(), 'close')));
  return ports;
}
