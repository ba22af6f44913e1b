// One store for the whole run, so that each image is booted once.
import { execFile } from 'node:child_process';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { onTestFinished } from 'vitest';
import { Host, type HostOptions, type SnapshotReference } from 'vmfork';
import { type BuildImageOptions, buildImage, Sandbox, type SandboxCreateOptions } from 'vmfork/sandbox';
import { firecrackerPath, fixtures, guestTimeoutMs, runDir } from './fixtures.js';

export const isRoot = process.getuid?.() === 0;

export const patient = { timeoutMs: guestTimeoutMs };

export const patientBuild = {
  bootTimeoutMs: guestTimeoutMs,
  requestTimeoutMs: guestTimeoutMs,
  hookTimeoutMs: guestTimeoutMs,
  unreadGraceMs: 10 * guestTimeoutMs,
  retentionMs: 10 * guestTimeoutMs,
};

/** Without a pool, since refilling one takes the emulated host's only processor from the guests. */
export function openHost(options: HostOptions = {}): Promise<Host> {
  return Host.open({ dir: join(runDir(), 'store'), firecracker: firecrackerPath(), pool: 0, ...options });
}

/** Gives the image's name, after building it if no earlier test has. */
export async function image(
  host: Host,
  options: Partial<BuildImageOptions> & { name: string },
): Promise<string> {
  if (!(await host.snapshots.list()).some(({ name }) => name === options.name)) {
    await buildImage(host, { from: fixtures().debian, memoryMiB: 256, ...patientBuild, ...options });
  }
  return options.name;
}

/** Debian on pmem, with the default disk. Its after-fork hook logs what it sees to /hook.log. */
export function debian(host: Host): Promise<string> {
  const hook = '#!/bin/sh\nread -r name </proc/sys/kernel/hostname\necho "$name $ROLE" >>/hook.log\n';
  return image(host, {
    name: 'debian',
    envs: { FROM_IMAGE: 'yes' },
    setup: [
      (box) => box.files.write('/etc/vmfork/after-fork', hook),
      ['chmod', '+x', '/etc/vmfork/after-fork'],
    ],
  });
}

/** A sandbox that ends with the test. */
export async function create(
  host: Host,
  from: SnapshotReference,
  options: SandboxCreateOptions = {},
): Promise<Sandbox> {
  const box = await Sandbox.create(host, from, options);
  onTestFinished(() => box.kill());
  return box;
}

/** What a script prints. Under emulation, sh starts much sooner than bash. */
export async function sh(box: Sandbox, script: string): Promise<string> {
  return (await box.commands.run(['sh', '-ec', script], patient)).stdout.trimEnd();
}

/** The guest memory that its Firecracker holds for itself. Pages of a root on pmem are not that. */
export async function privateMiB({ pid }: Sandbox): Promise<number> {
  return Number(/^RssAnon:\s+(\d+)/m.exec(await readFile(`/proc/${pid}/status`, 'utf8'))?.[1]) / 1024;
}

/** How far the guest's clock is outside the interval in which it was read, in ms. */
export async function clockError(box: Sandbox): Promise<number> {
  const before = Date.now();
  await box.files.write('/dev/shm/now', 'x');
  const after = Date.now();
  const time = (await box.files.getInfo('/dev/shm/now')).modifiedTime.getTime();
  return Math.max(0, before - time, time - after);
}

export function program(name: string): string {
  return fileURLToPath(new URL(`programs/${name}`, import.meta.url));
}

/** Runs one of `programs` in a new Node process, and gives the JSON that it prints. */
export async function inNewProcess(name: string, ...args: string[]): Promise<unknown> {
  return JSON.parse((await promisify(execFile)(process.execPath, [program(name), ...args])).stdout);
}
