import { subscribe } from 'node:diagnostics_channel';
import { setMaxListeners } from 'node:events';
import { resolve } from 'node:path';
import type { Command } from 'commander';
import { describeDiagnostic } from '../base/diagnostics.js';
import { programPath } from '../base/programs.js';
import { throwIfAborted } from '../base/waiting.js';
import type { Store } from '../index.js';
import { defaultStoreDir } from '../store/layout.js';
import { exitCodeFor, exitCodeForSignal, reportFailure } from './failures.js';
import { Output } from './output.js';

/** What every command is given. */
export interface Context {
  /** The store, as an absolute path. */
  readonly dir: string;
  /** Set only if the user chose a binary. */
  readonly firecracker: string | undefined;
  readonly output: Output;
  /** Aborted by Ctrl-C, SIGTERM, SIGHUP, or the closing of stdout. */
  readonly signal: AbortSignal;
}

interface GlobalOptions {
  dir?: string;
  firecracker?: string;
  simulator?: boolean;
  json?: boolean;
}

const endingSignals = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

/** Loading it takes longer than most calls to the daemon, so only the commands that need it do. */
export function library(): Promise<typeof import('../index.js')> {
  return import('../index.js');
}

export function examples(...lines: string[]): string {
  return `\nExamples:\n${lines.map((line) => `  ${line}`).join('\n')}`;
}

/**
 * Makes an action for commander. `work` gets the operands and then the options, and may give an exit code.
 * `failureCode` replaces the usual codes, for a command whose exit code is otherwise its guest's.
 */
export function action<Args extends unknown[]>(
  work: (context: Context, ...args: Args) => Promise<unknown>,
  failureCode?: number,
): (this: Command, ...args: unknown[]) => Promise<void> {
  return async function (this: Command, ...args: unknown[]): Promise<void> {
    const options = this.optsWithGlobals<GlobalOptions>();
    const stop = new AbortController();
    setMaxListeners(0, stop.signal);
    const output = new Output(options.json ?? false, () => stop.abort(0));
    if (process.env.VMFORK_DEBUG) {
      subscribe('vmfork:error', (message) => output.note(`vmfork: ${describeDiagnostic(message)}`));
    }
    const interrupt = (name: NodeJS.Signals): void => {
      // The first asks for a tidy end, and the second does not wait for it.
      if (stop.signal.aborted) process.exit(exitCodeForSignal(name));
      stop.abort(exitCodeForSignal(name));
    };
    for (const name of endingSignals) process.on(name, interrupt);
    try {
      const context = { ...locate(options), output, signal: stop.signal };
      const code = await work(context, ...(args as Args));
      process.exitCode = typeof code === 'number' ? code : 0;
    } catch (error) {
      // Ctrl-C also reaches our child processes, whose failure may be noticed before the abort is.
      if (!stop.signal.aborted) reportFailure(output, error);
      process.exitCode = stop.signal.aborted ? stop.signal.reason : (failureCode ?? exitCodeFor(error));
    } finally {
      output.endProgress();
      for (const name of endingSignals) process.off(name, interrupt);
    }
  };
}

function locate(options: GlobalOptions): Pick<Context, 'dir' | 'firecracker'> {
  if (options.dir === '') throw new TypeError('--dir must name a directory.');
  const binary = options.simulator
    ? programPath('vmfork-simulator')
    : (options.firecracker ?? process.env.VMFORK_FIRECRACKER);
  return {
    dir: resolve(options.dir ?? defaultStoreDir()),
    firecracker: binary?.includes('/') ? resolve(binary) : binary || undefined,
  };
}

/** For a command that starts no VM. It needs no Firecracker. */
export async function openStore({ dir, signal }: Context): Promise<Store> {
  const { Store } = await library();
  throwIfAborted(signal);
  return Store.open({ dir });
}
