// A PostgreSQL of its own, for the fleet's benchmark and tests.
import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync } from 'node:fs';
import { appendFile, chown, mkdtemp, rm } from 'node:fs/promises';
import { type AddressInfo, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { createInterface } from 'node:readline';
import { promisify } from 'node:util';

export interface Postgres extends AsyncDisposable {
  url: string;
  /** Ends it without a checkpoint, so that the next start has to recover. */
  crash(): Promise<void>;
  start(): Promise<void>;
}

const debianDir = '/usr/lib/postgresql';
const versions = existsSync(debianDir) ? readdirSync(debianDir).sort((a, b) => Number(b) - Number(a)) : [];
const bin = [
  ...(process.env.PATH ?? '').split(delimiter),
  ...versions.map((each) => join(debianDir, each, 'bin')),
].find((dir) => existsSync(join(dir, 'initdb')) && existsSync(join(dir, 'postgres')));
/** It refuses to run as root. */
const nobody = process.geteuid?.() === 0 ? { uid: 65_534, gid: 65_534 } : undefined;

export const whyNoPostgres: string | undefined = bin ? undefined : "PostgreSQL's server is not installed";

/** It trusts whoever is on the subnet of `host`, which must be loopback or lead only to the caller's namespaces. */
export async function startPostgres(host = '127.0.0.1'): Promise<Postgres> {
  if (!bin) throw new Error(whyNoPostgres);
  const dir = await mkdtemp(join(tmpdir(), 'vmfork-postgres-'));
  if (nobody) await chown(dir, nobody.uid, nobody.gid);
  const options = { ...nobody, cwd: dir, env: { LC_ALL: 'C', PATH: process.env.PATH } };
  const port = await freePort(host);
  let server: { child: ChildProcess; exited: Promise<unknown> } | undefined;

  const start = async (): Promise<void> => {
    const args = ['-D', dir, '-h', host, '-p', String(port), '-k', '', '-c', 'shared_buffers=64MB'];
    // It ends with this process, however that ends.
    const child = spawn('setpriv', ['--pdeathsig=QUIT', join(bin, 'postgres'), ...args], {
      ...options,
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    server = { child, exited: once(child, 'exit') };
    let log = '';
    for await (const line of createInterface(child.stderr)) {
      log += `${line}\n`;
      if (line.includes('ready to accept connections')) return void setImmediate(() => child.stderr.resume());
    }
    throw new Error(`PostgreSQL did not start:\n${log}`);
  };
  const crash = async (): Promise<void> => {
    server?.child.kill('SIGQUIT');
    await server?.exited;
  };
  const close = async (): Promise<void> => {
    await crash();
    await rm(dir, { recursive: true, force: true });
  };
  try {
    const args = ['-D', dir, '-U', 'vmfork', '-A', 'trust', '-E', 'UTF8', '--no-sync'];
    await promisify(execFile)(join(bin, 'initdb'), args, options);
    await appendFile(join(dir, 'pg_hba.conf'), `host all all ${host}/24 trust\n`);
    await start();
  } catch (error) {
    await close();
    throw error;
  }
  return { url: `postgres://vmfork@${host}:${port}/postgres`, crash, start, [Symbol.asyncDispose]: close };
}

async function freePort(host: string): Promise<number> {
  const server = createServer().listen(0, host);
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  await once(server.close(), 'close');
  return port;
}
