import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdir, readFile, readlink } from 'node:fs/promises';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { type BootOptions, Host } from 'vmfork';
import { probeGuest } from 'vmfork/testing';
import { unless } from '#lib/base/errors.js';
import { toLabels } from '#lib/sandbox/label.js';
import { type Lab, scratch } from '../lab.js';
import { hostAgents } from './agents.js';

export const commandLine = fileURLToPath(new URL('../../cli/main.js', import.meta.url));

export interface Served extends AsyncDisposable {
  /** For its clients: the SDKs, and the command line. */
  env: NodeJS.ProcessEnv;
  /** The daemon and the gateway. */
  pids: number[];
}

/** Runs `vmfork serve` on a new store, in which `prepare` has kept a snapshot. */
export async function serve(
  lab: Lab,
  firecracker: string,
  prepare: (host: Host) => Promise<void>,
): Promise<Served> {
  const dir = await scratch(lab.dir);
  const host = await Host.open({ dir: dir.path, firecracker, pool: 0 });
  await prepare(host).finally(() => host.close());

  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^E2B_|^VMFORK_API_KEY$|_proxy$/i.test(name),
  );
  const env: NodeJS.ProcessEnv = {
    ...Object.fromEntries(inherited),
    VMFORK_DIR: dir.path,
    VMFORK_FIRECRACKER: firecracker,
    E2B_DOMAIN: 'localhost',
  };
  // The library's side of each comparison has neither a jail nor limits.
  const args = [commandLine, 'serve', '--port', '0', '--no-jailer', '--no-limits'];
  const server = spawn(process.execPath, args, { env, stdio: ['ignore', 'pipe', 'pipe'] });
  const exited = once(server, 'exit');
  let log = '';
  server.stderr.on('data', (chunk) => {
    log = (log + chunk).slice(-4096);
  });
  for await (const line of createInterface(server.stdout)) {
    const [, name, value] = /(E2B_\w+)=(\S+)/.exec(line) ?? [];
    if (name) env[name] = value;
    if (!(env.E2B_API_URL && env.E2B_SANDBOX_URL && env.E2B_API_KEY)) continue;
    setImmediate(() => server.stdout.resume());
    return {
      env,
      pids: await nodeProcessesFrom(server.pid as number),
      [Symbol.asyncDispose]: async () => {
        server.kill();
        await exited;
        await dir[Symbol.asyncDispose]();
      },
    };
  }
  throw new Error(`"vmfork serve" ended before it was ready:\n${log}`);
}

/** A server whose sandboxes start from `image`, and run their commands on this host. */
export async function serveSimulated(lab: Lab): Promise<Served> {
  const agents = await hostAgents(lab);
  const served = await serve(lab, agents.firecracker, keepImage);
  return {
    ...served,
    [Symbol.asyncDispose]: async () => {
      await served[Symbol.asyncDispose]();
      await agents[Symbol.asyncDispose]();
    },
  };
}

export async function keepImage(host: Host): Promise<void> {
  const labels = toLabels({ envs: {}, settings: {}, positions: [] });
  // The declarations leave out `labels`, which is internal.
  await using vm = await host.boot({ ...probeGuest, memoryMiB: 16, vsock: true, labels } as BootOptions);
  await (await vm.snapshot({ name: 'image' })).close();
}

async function nodeProcessesFrom(pid: number): Promise<number[]> {
  if ((await readlink(`/proc/${pid}/exe`).catch(unless('ENOENT'))) !== process.execPath) return [];
  const found = [pid];
  for (const other of (await readdir('/proc')).filter((name) => /^\d+$/.test(name))) {
    const status = await readFile(`/proc/${other}/status`, 'utf8').catch(unless('ENOENT', 'ESRCH'));
    if (status?.includes(`\nPPid:\t${pid}\n`)) found.push(...(await nodeProcessesFrom(Number(other))));
  }
  return found;
}
