import { programPath } from '../base/programs.js';

export type {
  DiskOptions,
  FillOptions,
  ProbeInfo,
  ProbeOptions,
  ProbeTarget,
  RangeOptions,
  ReplayOptions,
  ReplayResult,
  TouchOptions,
  TouchResult,
  WriteDiskOptions,
  WriterOptions,
  WriterReport,
} from './probe.js';
export { Probe } from './probe.js';
export type { ArenaRange, TouchPlan } from './ranges.js';
export { encodeScript, type ScriptStep } from './script.js';
export { checksumOf, fillPattern, touchPattern } from './twins.js';

/** The path of an executable that stands in for Firecracker, and needs neither KVM nor privileges. */
export const simulator: string = programPath('vmfork-simulator');

/** Boot options for the probe guest. It prints `ready` once it accepts commands. */
export const probeGuest: Readonly<{ kernel: string; bootArgs: string; ready: string }> = Object.freeze({
  // The guest is built only for x86-64. Elsewhere the simulator runs it, and takes any ELF file as the kernel.
  kernel: process.arch === 'x64' ? programPath('vmfork-probe') : simulator,
  bootArgs: 'vmfork-probe',
  ready: 'probe ready',
});

/** Where the probe's arena starts in a memory file or image. It runs from there to the end. */
export const arenaFileOffset: number = 2 * 2 ** 20;
