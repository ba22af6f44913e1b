import { spawn, spawnSync } from 'node:child_process';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { onTestFinished } from 'vitest';
import { openStore, sha256 } from './states.js';

export const works = (program: string, ...args: string[]) => spawnSync(program, args).status === 0;
/** For the title of a test that `runIf` may skip. */
export const unless = (isPossible: boolean, why: string) => (isPossible ? '' : ` (skipped: ${why})`);
export const canTrace = works('strace', '-o', '/dev/null', 'true');
export const canMount = works('unshare', '--mount', 'mount', '-t', 'tmpfs', 'none', '/tmp');

/** What the diagnostics receive until the test ends. */
export function reportedErrors() {
  const messages = [];
  const listener = (message) => void messages.push(message);
  subscribe('vmfork:error', listener);
  onTestFinished(() => void unsubscribe('vmfork:error', listener));
  return messages;
}

export function tempDir(): string {
  const dir = mkdtempSync(join(tmpdir(), 'vmfork-store-'));
  onTestFinished(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

/** A store that is closed when the test ends. */
export async function testStore(dir = tempDir(), options = {}) {
  const store = await openStore(dir, options);
  onTestFinished(() => store.close());
  return store;
}

/** So that nothing is served from what this process has open. */
export async function reopen(store) {
  await store.close();
  return testStore(store.dir);
}

/** Every name under a directory, with its mode, time and content. */
export function fingerprint(dir: string): string[] {
  return ['.', ...readdirSync(dir, { recursive: true }).sort()].map((name) => {
    const path = join(dir, String(name));
    const status = statSync(path);
    return `${name} ${status.mode} ${status.mtimeMs} ${status.isFile() ? sha256(readFileSync(path)) : ''}`;
  });
}

export const helpersUrl = new URL('./states.js', import.meta.url).href;

/** The arguments for a Node process that runs `body`, with the helpers as `t` and its arguments as `args`. */
export function scriptArguments(body: string, ...args: string[]): string[] {
  const source = `import * as t from '${helpersUrl}'; const args = process.argv.slice(1); ${body}`;
  return ['--input-type=module', '-e', source, ...args];
}

export function startNode(args: string[]) {
  const child = spawn(process.execPath, args, { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(child, 'close');
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const kill = () => {
    child.kill('SIGKILL');
    return exited;
  };
  onTestFinished(async () => void (await kill()));
  return { child, exited, lines, kill, line: async () => (await lines.next()).value };
}

/** Runs SQL on a store's database in another process, which stays until it is killed. */
export async function runSql(dir: string, sql: string) {
  const script = `const db = new (require('libsql'))(process.argv[1], { timeout: 60000 });
    db.exec(process.argv[2]); console.log('done'); process.stdin.on('end', () => db.close()).resume();`;
  const other = startNode(['-e', script, join(dir, 'records', 'store.db'), sql]);
  if ((await other.line()) !== 'done') throw new Error(`This failed: ${sql}`);
  return other;
}
