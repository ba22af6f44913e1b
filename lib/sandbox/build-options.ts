import {
  checkBoolean,
  checkInteger,
  checkOptions,
  checkText,
  outOfRange,
  wrongType,
} from '../base/arguments.js';
import { checkLimits } from '../firecracker/cgroups.js';
import {
  type BootFiles,
  checkDockerfileOptions,
  dockerfileOptionNames,
  type LayeredOptions,
  type LayeredProgress,
} from '../images/index.js';
import type { Limits, Metadata, NetworkOptions } from '../index.js';
import { checkNetworkOptions } from '../network/index.js';
import { checkName, toKeepRequest } from '../store/index.js';
import { type CommandLine, commandFields } from './agent/command-requests.js';
import { checkCallback, checkDuration } from './agent/settings.js';
import { checkMachine, checkOverrides, type Overrides, type SandboxOptions } from './options.js';
import type { Sandbox } from './sandbox.js';
import type { OutputListener } from './service.js';
import { checkServiceOptions, type ServiceOptions, serviceOptionNames } from './service-options.js';

/** A shell command, an argument list, or a function that does what it likes with the sandbox. */
export type SetupStep = CommandLine | ((sandbox: Sandbox) => unknown);

export interface ImageDrive {
  /** A disk image. The store keeps a copy, which all sandboxes share and none can write to. */
  path: string;
  /** Where to mount it, with the image's own `mount`. Without this it is only a device. */
  mountAt?: string;
}

export interface ImageProgress {
  step: LayeredProgress['step'] | 'boot' | 'setup' | 'service' | 'snapshot';
  message: string;
}

type RootOptions = Pick<LayeredOptions, (typeof rootOptionNames)[number]>;

/** `envs` and the settings go into the image, as the defaults of its sandboxes. */
export interface BuildImageOptions extends SandboxOptions, RootOptions, ServiceOptions, OutputListener {
  /** A Dockerfile, a directory, a tar, a container archive, a registry reference, or what `prepareBootFiles` gave. */
  from: string | BootFiles;
  name: string;
  /** Takes the name over from another snapshot, once the build has succeeded. */
  replace?: boolean;
  metadata?: Metadata;
  /** Run in order, as the image's USER. What they leave running is part of the image. */
  setup?: string | readonly SetupStep[];
  /** Default: 512. */
  memoryMiB?: number;
  /** Default: 1. */
  vcpus?: number;
  /** The size of the thin disk that takes all writes, or 0 to keep them in the guest's memory. Default: 32768. */
  diskMiB?: number;
  drives?: readonly ImageDrive[];
  network?: boolean | NetworkOptions;
  limits?: Limits;
  /** Returns the memory that the guest frees to the host. Default: true wherever its forks then stay live. */
  balloon?: boolean;
  /** Default: 60 000. */
  bootTimeoutMs?: number;
  /** For each RUN and set-up command, or 0 for no limit. Default: 1 800 000. */
  setupTimeoutMs?: number;
  onProgress?: (progress: ImageProgress) => void;
}

export const rootOptionNames = [
  'tag',
  'kernel',
  'modules',
  'extraModules',
  'root',
  'maxRootMiB',
  ...dockerfileOptionNames,
] as const;
export const defaultMemoryMiB = 512;
export const defaultDiskMiB = 32_768;
const maxDrives = 8;

/** Finds what is wrong before the minutes that a build can take. */
export function checkBuildOptions(options: BuildImageOptions): Overrides {
  const overrides = checkOverrides(options, [
    ...(['from', 'name', 'replace', 'metadata', 'setup', 'envs', ...rootOptionNames] as const),
    ...(['memoryMiB', 'vcpus', 'diskMiB', 'drives', 'network', 'limits', 'balloon'] as const),
    ...(['bootTimeoutMs', 'setupTimeoutMs', 'onProgress', 'onOutput', 'signal'] as const),
    ...serviceOptionNames,
  ]);
  const { network = false, limits, drives = [] } = options;
  checkSource(options);
  checkDockerfileOptions(options);
  checkServiceOptions(options);
  checkName(options.name);
  toKeepRequest(options);
  for (const step of stepsOf(options)) if (typeof step !== 'function') commandFields(step);
  checkMachine(options);
  if (options.diskMiB !== 0) checkInteger('diskMiB', options.diskMiB ?? defaultDiskMiB, 16, 2 ** 22);
  if (!Array.isArray(drives)) throw wrongType('drives', 'an array', drives);
  if (drives.length > maxDrives) throw outOfRange('drives', `at most ${maxDrives} drives`, drives);
  for (const drive of drives) checkDrive(drive);
  if (typeof network !== 'boolean') checkNetworkOptions(network);
  if (limits !== undefined) checkLimits(limits);
  checkBoolean('balloon', options.balloon ?? false);
  checkDuration('bootTimeoutMs', options.bootTimeoutMs ?? 1, 1);
  checkDuration('setupTimeoutMs', options.setupTimeoutMs ?? 0);
  checkCallback('onProgress', options.onProgress);
  checkCallback('onOutput', options.onOutput);
  return overrides;
}

export function stepsOf({ setup = [] }: BuildImageOptions): readonly SetupStep[] {
  if (typeof setup === 'string') return [setup];
  if (Array.isArray(setup)) return setup;
  throw wrongType('setup', 'a command, or an array of commands and functions', setup);
}

function checkSource(options: BuildImageOptions): void {
  const { from } = options;
  if (typeof from !== 'object' || from === null) {
    checkText('from', from);
    return;
  }
  for (const name of ['kernel', 'initrd', 'root', 'rootKind', 'bootArgs'] as const) {
    checkText(`from.${name}`, from[name]);
  }
  const unused = rootOptionNames.find((name) => options[name] !== undefined);
  if (unused)
    throw new TypeError(`${unused} has no effect on ready-made boot files. Give it to prepareBootFiles.`);
}

function checkDrive(drive: ImageDrive): void {
  const { path, mountAt = '/' } = checkOptions('A drive', drive, ['path', 'mountAt']);
  checkText("A drive's path", path);
  if (!checkText('mountAt', mountAt).startsWith('/'))
    throw outOfRange('mountAt', 'an absolute path', mountAt);
}
