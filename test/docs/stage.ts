// Where an example runs: a home and a store of its own, and the simulator under Firecracker's name.
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { createInterface } from 'node:readline';
import { expect } from 'vitest';
import { simulator } from 'vmfork/testing';
import { main } from '../cli/setup.js';
import { atEnd } from '../lifetime.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { storeImage } from '../sandbox/simulated.js';
import { root } from './pages.js';

export const timeoutMs = 300_000;
export const stageFile = (name: string): string => new URL(`stage/${name}`, import.meta.url).href;
export const withGuests = ['--import', stageFile('guests.js')];

export async function makeStage() {
  const home = await makeDirectory();
  const [bin, modules] = [join(home, 'bin'), join(home, 'node_modules')];
  for (const dir of [bin, modules]) mkdirSync(dir);
  const script = (name, line) => writeFileSync(join(bin, name), `#!/bin/sh\n${line} "$@"\n`, { mode: 0o755 });
  script('firecracker', `VMFORK_SIMULATOR_VSOCK='${home}/vsock' exec '${simulator}'`);
  script('python', 'exec python3');
  symlinkSync(root, join(modules, 'vmfork'));
  symlinkSync(join(root, 'node_modules/e2b'), join(modules, 'e2b'));
  symlinkSync(join(root, 'examples/support/own-firecracker.js'), join(home, 'own-firecracker.js'));

  // Nothing else is inherited, so that no example finds the developer's store, bucket, proxy or E2B account.
  const env = {
    HOME: home,
    PATH: bin + delimiter + process.env.PATH,
    VMFORK_DIR: join(home, 'store'),
    VMFORK_NATIVE_DIR: process.env.VMFORK_NATIVE_DIR,
    PYTHONPATH: join(root, 'python/src'),
    PYTHONDONTWRITEBYTECODE: '1',
  };
  /** Gives what the program printed, unless it failed. */
  const run = (program: string, args: string[], more = {}) =>
    new Promise<string>((resolve, reject) => {
      const options = { cwd: home, env: { ...env, ...more }, timeout: timeoutMs, killSignal: 9 };
      execFile(program, args, options, (error, stdout) => (error ? reject(error) : resolve(stdout)));
    });
  return { home, env, run, script, firecracker: join(bin, 'firecracker') };
}

export type Stage = Awaited<ReturnType<typeof makeStage>>;

/** Its store has the image "python". */
export async function stageWithImage(): Promise<Stage> {
  const stage = await makeStage();
  await storeImage(stage.env.VMFORK_DIR, stage.firecracker, 'python');
  return stage;
}

/** Starts `vmfork serve` on loopback, and gives the variables for its clients. */
export function startServer({ env }: Stage, flags: string[] = [], more = {}) {
  const args = [...withGuests, main, 'serve', '--no-jailer', '--no-limits', ...flags];
  return serveWith([process.execPath, ...args], { ...env, ...more });
}

export async function serveWith(
  [program, ...args]: string[],
  env: Stage['env'],
): Promise<Record<string, string>> {
  args.push(...'--json --port 0 --log-level error'.split(' '));
  const server = spawn(program, args, { env, stdio: ['ignore', 'pipe', 'inherit'] });
  const exited = once(server, 'exit');
  atEnd(() => server.kill() && exited);
  let printed = '';
  for await (const line of createInterface(server.stdout)) {
    printed += line;
    if (line.endsWith('}')) break;
  }
  const variables = JSON.parse(printed);
  for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL'])
    expect(variables[name]).toMatch(/^http:\/\/127\.0\.0\.1:/);
  return { ...variables, E2B_DOMAIN: 'localhost' };
}
