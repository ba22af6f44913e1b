import { readFile } from 'node:fs/promises';
import type { Duplex } from 'node:stream';
import type { BootOptions, Host, Vm } from 'vmfork';
import { checksumOf, fillPattern, Probe, probeGuest } from 'vmfork/testing';
import { programPath } from '#lib/base/programs.js';
import { prepareBootFiles } from '#lib/images/index.js';
import { AgentClient, Commands, dialVsock, Files } from '#lib/sandbox/agent/index.js';

export const mib = 2 ** 20;
export const pageBytes = 4096;

/** What the benchmarks boot. Either kind runs the probe's command loop on the serial console. */
export interface Guest {
  description: string;
  kernel: string;
  initrd?: string;
  bootArgs: string;
  ready: string;
  root?: { path: string; kind: 'block' | 'pmem' };
  /** Memory that the guest needs for itself, beside the probe's arena. */
  reservedMiB: number;
  /** Runs once the guest is ready, if it has a vsock device. */
  startProbe?(vsockPath: string, memoryMiB: number, hasDisk: boolean): Promise<void>;
}

const patienceMs = 600_000;

export const bareProbe: Guest = { description: 'the probe guest, one vCPU', ...probeGuest, reservedMiB: 0 };

export async function linuxGuest(from: string, kernel: string | undefined, dir: string): Promise<Guest> {
  const files = await prepareBootFiles({ from, kernel, dir });
  const program = await readFile(programPath('vmfork-probe-linux'));
  const reservedMiB = 192;
  return {
    description: `Linux from ${from}, one vCPU`,
    kernel: files.kernel,
    initrd: files.initrd,
    bootArgs: files.bootArgs,
    ready: 'vmfork-agent ready',
    root: { path: files.root, kind: files.rootKind },
    reservedMiB,
    async startProbe(vsockPath, memoryMiB, hasDisk) {
      await using agent = new AgentClient({ dial: dialVsock(vsockPath), requestTimeoutMs: patienceMs });
      await new Files(agent).write('/probe', program, { user: 'root' });
      const commands = new Commands(agent);
      await commands.run(['chmod', '+x', '/probe'], { user: 'root' });
      const disk = files.rootKind === 'block' ? '/dev/vdb' : '/dev/vda';
      const probe = ['/probe', '/dev/ttyS0', `${memoryMiB - 2}`, ...(hasDisk ? [disk] : [])];
      await commands.run(probe, { user: 'root', background: true, timeoutMs: 0 });
    },
  };
}

export function probeOf(vm: { console: Duplex; exited: Promise<unknown> }): Probe {
  return new Probe(vm, { timeoutMs: patienceMs });
}

/** Boots through vmfork. */
export async function bootVm(
  host: Host,
  guest: Guest,
  memoryMiB: number,
  drives: BootOptions['drives'] = [],
): Promise<Vm> {
  const { kernel, initrd, bootArgs, ready, root, startProbe } = guest;
  const vm = await host.boot({
    kernel,
    initrd,
    bootArgs,
    ready,
    readyTimeoutMs: patienceMs,
    memoryMiB: memoryMiB + guest.reservedMiB,
    drives: root ? [{ ...root, readOnly: true }, ...drives] : drives,
    vsock: startProbe !== undefined,
  });
  await startGuestProbe(guest, vm, memoryMiB, drives.length > 0);
  return vm;
}

export async function startGuestProbe(
  { startProbe }: Guest,
  vm: { console: Duplex; vsockPath: string | undefined },
  memoryMiB: number,
  hasDisk: boolean,
): Promise<void> {
  if (!startProbe) return;
  await Promise.all([
    printed(vm.console, probeGuest.ready),
    startProbe(vm.vsockPath as string, memoryMiB, hasDisk),
  ]);
}

export function printed(console: Duplex, text: string): Promise<void> {
  let seen = '';
  return new Promise((resolve) => {
    console.on('data', function look(chunk: Buffer): void {
      seen = seen.slice(-text.length) + chunk.toString('latin1');
      if (!seen.includes(text)) return;
      console.off('data', look);
      resolve();
    });
  });
}

export interface Pattern {
  offsetMiB?: number;
  mib: number;
  seed: number;
  stride?: number;
}

/** Checks four slices of what a fill wrote against the same fill done here. Each `turn` takes others. */
export async function verifyPattern(
  probe: Probe,
  { offsetMiB = 0, mib: spanMiB, seed, stride = 1 }: Pattern,
  turn: number,
): Promise<void> {
  const length = 16 * stride * pageBytes;
  const slices = Math.floor((spanMiB * mib) / length);
  for (let i = 0; i < Math.min(4, slices); i++) {
    const offset = offsetMiB * mib + ((Math.floor((i * slices) / 4) + turn * 7) % slices) * length;
    const expected = new Uint8Array(length);
    fillPattern(expected, offset, seed, stride);
    if ((await probe.checksum({ offset, length })) !== checksumOf(expected, offset)) {
      throw new Error(`A child's memory is wrong at offset ${offset}.`);
    }
  }
}

/** Checks the start of a MiB that `tileDisk` wrote after a fill with that seed. */
export async function verifyTile(probe: Probe, offset: number, seed: number): Promise<void> {
  const expected = new Uint8Array(16 * pageBytes);
  fillPattern(expected, 0, seed);
  if ((await probe.checksumDisk({ offset, length: expected.length })) !== checksumOf(expected, offset))
    throw new Error(`A child's disk is wrong at offset ${offset}.`);
}
