// What the kernel shows of a VM's shared memory, and what it can be made to do to it.
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { release } from 'node:os';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { describe, expect, onTestFinished } from 'vitest';
import type { Vm } from 'vmfork';
import { isAtLeast } from '#lib/firecracker/binary.js';
import { eventually, isRoot, onEachBench } from './setup.js';

const script = fileURLToPath(new URL('./kernel.py', import.meta.url));
const run = (...args: string[]) => promisify(execFile)('python3', ['-IS', script, ...args]);

export const whyNoSharing = !isAtLeast(release(), '6.4') && 'shared memory needs Linux 6.4';
export const whyNoReclaim = !isRoot && "reclaiming another process's pages needs root";

export function onEachSharingBench(declare: (binary: string) => void): void {
  if (whyNoSharing) describe.skip(`shared memory (skipped: ${whyNoSharing})`, () => onEachBench(declare));
  else onEachBench(declare);
}

export const reclaim = ({ pid }: Vm) => run('reclaim', `${pid}`);
export const reap = ({ pid }: Vm) => run('reap', `${pid}`);

/** Goes before a command. */
export function denying(what: 'ptrace' | 'notifiers' | 'protected-mapping'): { under: string[] } {
  return { under: ['python3', '-IS', script, 'deny', what] };
}

export async function attachDebugger(pid: number): Promise<() => Promise<unknown>> {
  const tracer = spawn('python3', ['-IS', script, 'debug', `${pid}`], { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(tracer, 'exit');
  const detach = async () => void (tracer.stdin.end() && (await exited));
  onTestFinished(detach);
  await Promise.race([once(tracer.stdout, 'data'), exited.then(() => expect.unreachable('no debugger'))]);
  return detach;
}

export function statusField({ pid }: Pick<Vm, 'pid'>, name: string): string | undefined {
  return new RegExp(`^${name}:\\s+(\\S+)`, 'm').exec(readFileSync(`/proc/${pid}/status`, 'latin1'))?.[1];
}

/** Resolves once all its threads have gone but the main one, which is held on its way out. */
export function untilHeld(vm: Vm): Promise<unknown> {
  return eventually(() => expect([statusField(vm, 'State'), statusField(vm, 'Threads')]).toEqual(['t', '1']));
}

/** The paths under /proc of a process's files of shared pages. */
export function sharedFilesOf(pid: number | undefined): string[] {
  return readdirSync(`/proc/${pid}/fd`)
    .map((fd) => `/proc/${pid}/fd/${fd}`)
    .filter((path) => {
      try {
        return readlinkSync(path).startsWith('/memfd:vmfork-shared');
      } catch {
        return false;
      }
    });
}
