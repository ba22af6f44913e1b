// Runs one example, unchanged, in a process of its own.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import type { Block } from './pages.js';
import { toJavaScript, toModule } from './programs.js';
import { type Stage, stageFile, timeoutMs, withGuests } from './stage.js';

export interface RunOptions {
  /** Code that shares the example's variables. In JavaScript it can `await prelude.report(value)`. */
  before?: string;
  after?: string;
  /** The example waits while this looks at what it reported. */
  onReport?(value): unknown;
  /** Goes before the interpreter on the command line. */
  under?: string[];
  env?: Record<string, string>;
  /** With Firecracker and Linux guests, in place of the simulator. */
  linux?: boolean;
  timeoutMs?: number;
}

function write(home: string, block: Block, { before = '', after = '', linux }: RunOptions): string[] {
  const code = `${before}\n${block.code}${after}\n`;
  if (block.language === 'python') {
    writeFileSync(join(home, 'example.py'), code);
    return [process.env.VMFORK_TEST_PYTHON, 'example.py'];
  }
  const [prelude, sandbox] = (linux ? ['linux.js', 'linux.js'] : ['prelude.js', 'sandbox.js']).map(stageFile);
  const source = toModule({ ...block, code }, prelude).replaceAll("'vmfork/sandbox'", `'${sandbox}'`);
  writeFileSync(join(home, 'example.mjs'), block.language === 'ts' ? toJavaScript(source) : source);
  return [process.execPath, ...(linux ? [] : withGuests), 'example.mjs'];
}

/** Gives what the example printed and reported, unless it failed. */
export async function runExample({ home, env }: Stage, block: Block, options: RunOptions = {}) {
  const [program, ...args] = [...(options.under ?? []), ...write(home, block, options)];
  const child = spawn(program, args, {
    cwd: home,
    env: { ...env, ...options.env },
    stdio: ['ignore', 'pipe', 'pipe', block.language === 'python' ? 'ignore' : 'ipc'],
    timeout: options.timeoutMs ?? timeoutMs,
    killSignal: 'SIGKILL',
  });
  const reports = [];
  let failure: unknown;
  child.on('message', async ({ value }: { value }) => {
    reports.push(value);
    try {
      await options.onReport?.(value);
    } catch (error) {
      failure ??= error;
    }
    child.send('go on', () => {});
  });
  const [[code, signal], printed, complaints] = await Promise.all([
    once(child, 'exit'),
    text(child.stdout),
    text(child.stderr),
  ]);
  if (failure) throw failure;
  if (code !== 0) throw new Error(`${block.place} ended with ${code ?? signal}:\n${printed}${complaints}`);
  return { printed, reports };
}

/** A fragment that prepares or checks for an example. */
export const fragment = (code: string): Block => ({
  ...{ page: 'fragment', line: 0, place: 'A fragment', language: 'js' },
  code: `${code}\n`,
});
