// The scripts that `Probe.replay` runs. native/testing/probe/commands.cpp reads them.
import { checkChoice, checkInteger } from '../base/arguments.js';

const kinds = ['read', 'write', 'disk-read', 'disk-write'] as const;

/** `count` pages of the arena from page `first` on, or one request for as many 4 KiB blocks of a disk. */
export type ScriptStep = readonly [kind: (typeof kinds)[number], first: number, count: number];

export const stepBytes = 8;

/** Gives the bytes to put into the arena, which `Probe.readDisk` can take from a disk. */
export function encodeScript(steps: readonly ScriptStep[]): Buffer {
  const bytes = Buffer.alloc(stepBytes * steps.length);
  for (const [index, [kind, first, count]] of steps.entries()) {
    const code = kinds.indexOf(checkChoice(`The kind of step ${index}`, kind, kinds));
    const pages = checkInteger(`The count of step ${index}`, count, 0, 2 ** 30 - 1);
    bytes.writeUInt32LE(checkInteger(`The start of step ${index}`, first, 0, 2 ** 32 - 1), stepBytes * index);
    bytes.writeUInt32LE(4 * pages + code, stepBytes * index + 4);
  }
  return bytes;
}
