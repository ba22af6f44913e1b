import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, existsSync, mkdtempSync, readFileSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished } from 'vitest';
import { DaemonClient } from '#lib/daemon/client.js';

export const main = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));
export const eventually = (read) => expect.poll(read, { timeout: 100_000, interval: 25 });
export const linesOf = (text) => text.split('\n').filter(Boolean);

export const pathWithoutFirecracker = process.env.PATH.split(delimiter)
  .filter((dir) => !existsSync(join(dir, 'firecracker')))
  .join(delimiter);

const script = spawnSync('sh', ['-c', 'command -v script'], { encoding: 'utf8' }).stdout.trim();
export const noTerminal = script ? '' : ' (skipped: script is not on PATH)';

/** A process that has ended may stay a zombie where nothing reaps orphans. */
export function isAlive(pid) {
  try {
    return !/\) Z /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}

export async function holderOf(dir) {
  using client = new DaemonClient(join(dir, 'holder/socket'));
  return (await client.call('health', {}, { signal: AbortSignal.timeout(30_000) }).catch(() => {}))?.pid;
}

/** A user's shell with a home and a store of its own. Its daemon is ended with the test. */
export function shell({ store = 'store', env: extra = {}, uid = undefined } = {}) {
  const home = realpathSync(mkdtempSync(join(tmpdir(), 'vmfork-cli-')));
  if (uid !== undefined) chmodSync(home, 0o777);
  const dir = join(home, store);
  const { PATH, VMFORK_NATIVE_DIR } = process.env;
  // The mirror is no address at all, so that only a test with a server of its own can download.
  const env = {
    PATH,
    VMFORK_NATIVE_DIR,
    HOME: home,
    VMFORK_DIR: dir,
    VMFORK_FIRECRACKER_MIRROR: 'none',
    VMFORK_KERNEL_MIRROR: 'none',
    ...extra,
  };
  const children = [];
  onTestFinished(async () => {
    for (const child of children) child.kill('SIGKILL');
    const pid = await holderOf(dir);
    if (pid && pid !== process.pid) process.kill(pid, 'SIGKILL');
    while (pid && pid !== process.pid && isAlive(pid))
      await new Promise((resolve) => setTimeout(resolve, 10));
    rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  });

  const launch = (program, args, more = {}) => {
    const child = spawn(program, args, { cwd: home, env: { ...env, ...more }, uid, gid: uid });
    children.push(child);
    const [out, err] = [[], []];
    child.stdin.on('error', () => {});
    child.stdout.on('data', (chunk) => out.push(chunk));
    child.stderr.on('data', (chunk) => err.push(chunk));
    const printed = () => Buffer.concat(out).toString();
    const done = once(child, 'close').then(([code]) => {
      const stderr = Buffer.concat(err).toString();
      return { code, stdout: printed(), stderr, bytes: Buffer.concat(out) };
    });
    return { child, printed, done };
  };
  const begin = (args, more) => launch(process.execPath, [main, ...args], more);
  const run = (args, { input = '', env: more = {} } = {}) => {
    const { child, done } = begin(args, more);
    child.stdin.end(input);
    return done;
  };
  const ok = async (...args) => {
    const { code, stdout, stderr } = await run(args);
    expect(code, `vmfork ${args.join(' ')}: ${stderr}`).toBe(0);
    return stdout;
  };
  const json = async (...args) => JSON.parse(await ok('--json', ...args));
  /** A mistake gives its code and a message, and neither output nor a stack trace. */
  const fails = async (expected, message, ...args) => {
    const { code, stdout, stderr } = await run(args);
    expect({ code, stdout, stderr }).toEqual({
      code: expected,
      stdout: '',
      stderr: expect.stringMatching(message),
    });
    expect(stderr).not.toMatch(/^\s+at /m);
  };
  const onTerminal = (args, more) => {
    const words = [process.execPath, main, ...args].map((word) => `'${word.replaceAll("'", "'\\''")}'`);
    const line = `stty cols 100 rows 40; exec ${words.join(' ')}`;
    return launch(script, ['-qefc', line, '/dev/null'], { TERM: 'xterm', SHELL: '/bin/sh', ...more });
  };
  const states = async (...flags) =>
    (await json('ls', ...flags)).map(({ name, state }) => `${name} ${state}`);

  let asked = 0;
  /** Talks to the probe guest, whose protocol native/testing/probe/serial.hpp describes. */
  const ask = async (vm, request) => {
    const tag = String(++asked).padStart(3, '0');
    await ok('send', vm, `@${tag}${request}`);
    let reply: string | undefined;
    await eventually(async () => {
      reply = new RegExp(`=${tag}(.*)\n`).exec(await ok('logs', vm))?.[1];
      return reply;
    }).toBeDefined();
    expect(reply).not.toContain('!');
    return reply;
  };
  // A length is sent plus one.
  const mebibyte = (2 ** 20 + 1).toString(36);
  const fill = (vm, seed) => ask(vm, `f0 ${mebibyte} ${seed}`);
  const checksum = (vm) => ask(vm, `c0 ${mebibyte}`);
  return { home, dir, begin, run, ok, json, fails, onTerminal, states, fill, checksum };
}

export async function withProbe(options) {
  const sh = shell(options);
  const { vms } = await sh.json('--simulator', 'start', '--name', 'box', '-m', '16M');
  return { ...sh, box: vms[0] };
}
