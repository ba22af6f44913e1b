import { open } from 'node:fs/promises';
import { machine, release } from 'node:os';
import { checkOptions } from '../base/arguments.js';
import { unless, VmforkError } from '../base/errors.js';
import { checkName } from './values.js';

/** Where a snapshot was taken. Firecracker restores one reliably only on the same three. */
export interface Origin {
  firecracker: string;
  cpu: string;
  kernel: string;
}

export interface OriginDifference {
  what: keyof Origin;
  saved: string;
  here: string;
}

const parts = ['firecracker', 'cpu', 'kernel'] as const;
const labels: Origin = { firecracker: 'Firecracker', cpu: 'the CPU', kernel: 'the host kernel' };

export async function currentOrigin(firecrackerVersion: string): Promise<Origin> {
  return { firecracker: firecrackerVersion, cpu: await describeCpu(), kernel: release() };
}

/** Kernels count as the same within a series, such as 6.1, so that a security update strands nothing. */
export function differencesOf(saved: Origin, here: Origin): OriginDifference[] {
  const essence = (origin: Origin, what: keyof Origin): string =>
    (what === 'kernel' && /^\d+\.\d+/.exec(origin.kernel)?.[0]) || origin[what];
  return parts
    .filter((what) => essence(saved, what) !== essence(here, what))
    .map((what) => ({ what, saved: saved[what], here: here[what] }));
}

export function checkCompatible(saved: Origin, here: Origin): void {
  const differences = differencesOf(saved, here);
  if (differences.length === 0) return;
  const list = differences.map((each) => `${labels[each.what]} was ${each.saved}, and is ${each.here} here`);
  const message = `This snapshot was taken on a different host: ${list.join('; ')}. Restore it on one that matches.`;
  throw new VmforkError('INCOMPATIBLE', message, { differences });
}

export function checkOrigin(origin: Origin): Origin {
  checkOptions('origin', origin, parts);
  return {
    firecracker: checkName(origin.firecracker, 'origin.firecracker'),
    cpu: checkName(origin.cpu, 'origin.cpu'),
    kernel: checkName(origin.kernel, 'origin.kernel'),
  };
}

/** Reads only the first processor's entry: the whole file is slow on a large host. */
async function describeCpu(): Promise<string> {
  const file = await open('/proc/cpuinfo').catch(unless('ENOENT', 'EACCES'));
  if (!file) return machine();
  try {
    const { buffer, bytesRead } = await file.read(Buffer.alloc(1024));
    const text = buffer.toString('latin1', 0, bytesRead);
    const field = (name: string): string | undefined =>
      new RegExp(`^${name}\\s*: (.+)$`, 'm').exec(text)?.[1];
    const vendor = field('vendor_id');
    return vendor ? `${vendor} family ${field('cpu family')} model ${field('model')}` : machine();
  } finally {
    await file.close();
  }
}
