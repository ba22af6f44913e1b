import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline/promises';
import type { Command } from 'commander';
import { hasCode } from '../../base/errors.js';
import { isSimulator } from '../../base/programs.js';
import { throwIfAborted } from '../../base/waiting.js';
import type { Host, Vm } from '../../index.js';
import { probeGuest, simulator } from '../../testing/index.js';
import { action, type Context, examples, library, openStore } from '../context.js';
import { type DemoOptions, forkAndVerify, guestMiB } from '../demo-steps.js';
import { exitCodes, reportFailure } from '../failures.js';
import { counted, plain } from '../text.js';
import { drawForTerminal } from '../tree/draw.js';
import { loadTrees, outline } from '../tree/outline.js';
import { integerFrom, parseMiB } from '../values.js';
import { describeCheck, install } from './host.js';

interface Booted {
  host: Host;
  parent: Vm;
}

const shownChildren = 16;

export function addDemo(program: Command): void {
  program
    .command('demo')
    .description('fork a small guest while it writes, and verify every child, in a temporary store')
    .option('-n, --count <children>', 'how many children', integerFrom(1, 1000), 16)
    .option('--dirty <size>', 'how much memory the parent fills first, in MiB or with a unit', parseMiB, 32)
    .addHelpText('after', examples('vmfork demo', 'vmfork demo -n 4 --dirty 1G', 'vmfork demo --simulator'))
    .action(action(demo));
}

async function demo(context: Context, options: DemoOptions): Promise<number> {
  const { output, signal } = context;
  const dir = await mkdtemp(join(tmpdir(), 'vmfork-demo-'));
  try {
    const booted = await bootOnTheBest({ ...context, dir }, options);
    await using host = booted.host;
    const simulated = isSimulator(host.firecracker.description);
    const label = simulated ? ' (simulated)' : '';
    output.remark(
      simulated
        ? 'Running on the simulator: its memory and page faults are real, but it runs no VM. All figures are simulated.'
        : `Running on ${host.firecracker.description}.`,
    );
    const report = await forkAndVerify(host, booted.parent, options, context);
    // The query also writes what the host has recorded, for the store to read.
    const root = await host.lineage.get(booted.parent, { signal });
    await using store = await openStore({ ...context, dir });
    const [tree] = await loadTrees(store, [root], { signal });
    const { failures } = report;
    const verdict =
      failures.length === 0
        ? output.paint(
            'green',
            `Verified the parent and ${counted(options.count, 'child', 'children')}${label}.`,
          )
        : output.paint('red', `${counted(failures.length, 'verification')} failed${label}.`);
    const firecracker = host.firecracker.description;
    await output.result({ ok: failures.length === 0, simulated, firecracker, ...report, tree }, () => [
      '',
      ...drawForTerminal(outline(tree ? [tree] : [], shownChildren), output.paint),
      '',
      ...failures.map(plain),
      verdict,
    ]);
    return failures.length === 0 ? 0 : exitCodes.damaged;
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

/** A binary that was named is never replaced by the simulator. */
async function bootOnTheBest(context: Context, options: DemoOptions): Promise<Booted> {
  const { dir, output, signal } = context;
  let failure: unknown;
  try {
    return await boot(context, options);
  } catch (error) {
    const isMissing = hasCode(error, 'FIRECRACKER_NOT_FOUND', 'UNSUPPORTED_VERSION');
    const cannotRun = hasCode(error, 'KVM_UNAVAILABLE', 'FIRECRACKER_EXITED', 'FIRECRACKER_API', 'TIMEOUT');
    if (!cannotRun && (!isMissing || context.firecracker !== undefined)) throw error;
    failure = error;
  }
  const { checkHost } = await library();
  const checks = await checkHost({ dir, firecracker: context.firecracker, signal });
  const missing = checks.filter(({ ok, required }) => required && !ok);
  const reasons = missing.flatMap((check) => describeCheck(check, (_colour, text) => text));
  output.note(`Firecracker cannot run here yet:\n${reasons.join('\n') || (failure as Error).message}\n`);
  if (missing.map(({ name }) => name).join() === 'firecracker' && (await agreesToDownload(context))) {
    try {
      return await boot({ ...context, firecracker: (await install(context)).firecracker }, options);
    } catch (error) {
      throwIfAborted(signal);
      reportFailure(output, error);
    }
  }
  return boot({ ...context, firecracker: simulator }, options);
}

async function boot({ dir, firecracker, signal }: Context, options: DemoOptions): Promise<Booted> {
  const { Host } = await library();
  const host = await Host.open({ dir, firecracker, pool: Math.min(options.count, 64), signal });
  try {
    return {
      host,
      parent: await host.boot({ ...probeGuest, memoryMiB: guestMiB(options), name: 'parent', signal }),
    };
  } catch (error) {
    await host.close();
    throw error;
  }
}

async function agreesToDownload({ output, signal }: Context): Promise<boolean> {
  if (output.isJson || !process.stdin.isTTY || !process.stderr.isTTY) return false;
  // Without line editing, Ctrl-C stays a signal.
  const lines = createInterface({ input: process.stdin, output: process.stderr, terminal: false });
  try {
    const closed = new Promise<string>((resolve) => lines.once('close', () => resolve('')));
    const asked = lines.question('Download the official Firecracker release now? [y/N] ', { signal });
    return /^y(es)?$/i.test((await Promise.race([asked, closed])).trim());
  } finally {
    lines.close();
  }
}
