import { release } from 'node:os';
import { currentDistribution, type Distribution, installCommands } from '../../base/distribution.js';
import { unless } from '../../base/errors.js';
import { type KernelFiles, realFiles } from '../../firecracker/own-cgroup.js';

/** The machine that is checked, and that advice must work on. Tests play others. */
export interface Machine {
  distribution: Distribution;
  /** As `uname -r` prints it. */
  kernel: string;
  uid: number;
  files: KernelFiles;
}

/** A failed check, with the shell commands that mend it. There may be none. */
export class Problem extends Error {
  readonly commands: readonly string[];

  constructor(message: string, commands: readonly string[] = []) {
    super(message);
    this.commands = commands;
  }
}

export async function thisMachine(): Promise<Machine> {
  const distribution = await currentDistribution();
  return { distribution, kernel: release(), uid: process.geteuid?.() ?? 0, files: realFiles };
}

export function asRoot(commands: readonly string[]): string[] {
  return commands.map((command) => `sudo ${command}`);
}

export function install({ distribution }: Machine, debianPackages: readonly string[]): string[] {
  return asRoot(installCommands(distribution, debianPackages));
}

/** It is empty where this kernel has no such file. */
export async function readSetting({ files }: Machine, path: string): Promise<string> {
  return ((await files.read(path).catch(unless('ENOENT'))) ?? '').trim();
}
