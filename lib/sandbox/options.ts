import { checkInteger, checkOptions, wrongType } from '../base/arguments.js';
import type {
  CaptureOptions,
  ChildOptions,
  ForkOptions,
  LaunchOptions,
  VmEnvironment,
  WaitOptions,
} from '../index.js';
import { checkFanOut, childNames } from '../vm/options.js';
import { maxMemoryMiB, maxVcpus } from '../vm/spec.js';
import { type AgentLimits, checkDuration, checkEnvs, checkLimits, defaultLimits } from './agent/settings.js';

/** Children and snapshots inherit these. */
export interface SandboxSettings extends AgentLimits {
  /** The sandbox is killed this long after it is created or woken. A child ends with its parent's deadline. Default: 0, for never. */
  lifetimeMs: number;
  /** When the image's after-fork hook is killed. Default: 60 000. */
  hookTimeoutMs: number;
}

export interface SandboxOptions extends Partial<SandboxSettings>, WaitOptions {
  /** Added to the variables that later commands get. Running processes keep theirs. */
  envs?: Record<string, string>;
}

export interface SandboxIdentity extends ChildOptions {
  /** Added to the fork's own `envs`. */
  envs?: Record<string, string>;
}

/** Default: the image's. The first use of another machine boots the image on it, and later ones find that kept. */
export interface MachineOptions {
  memoryMiB?: number;
  vcpus?: number;
}

export interface SandboxCreateOptions extends SandboxOptions, MachineOptions, ChildOptions, LaunchOptions {}

export interface SandboxWakeOptions extends Partial<SandboxSettings>, LaunchOptions {}

export interface SandboxFanOutOptions extends SandboxOptions, VmEnvironment, LaunchOptions {
  /** From 1 to 1000. Default: 1. */
  count?: number;
  /** It is called for all children before anything else happens. */
  each?: (index: number) => SandboxIdentity | undefined;
}

export interface SandboxRestoreOptions extends SandboxFanOutOptions, MachineOptions {}

export interface SandboxForkOptions extends SandboxFanOutOptions, CaptureOptions {}

/** What a sandbox gets in addition to, or in place of, what it inherits. */
export interface Overrides {
  envs: Record<string, string>;
  settings: Partial<SandboxSettings>;
}

export const defaultSettings: Readonly<SandboxSettings> = {
  ...defaultLimits,
  lifetimeMs: 0,
  hookTimeoutMs: 60_000,
};

export const settingNames = Object.keys(defaultSettings) as readonly (keyof SandboxSettings)[];
export const launchNames = ['memory', 'fillBytes', 'replay', 'signal'] as const;

/** Gives the settings that are among some options. */
export function checkSettings(options: Partial<SandboxSettings>): Partial<SandboxSettings> {
  checkLimits(options);
  checkDuration('lifetimeMs', options.lifetimeMs ?? 0);
  checkDuration('hookTimeoutMs', options.hookTimeoutMs ?? 1, 1);
  const chosen = settingNames.filter((name) => (options[name] ?? undefined) !== undefined);
  return Object.fromEntries(chosen.map((name) => [name, options[name]]));
}

export function checkOverrides<Options extends SandboxOptions>(
  options: Options,
  others: readonly (keyof Options & string)[],
): Overrides {
  checkOptions('options', options, [...others, ...settingNames]);
  return { envs: checkEnvs(options.envs), settings: checkSettings(options) };
}

export function checkMachine({ memoryMiB, vcpus }: MachineOptions): MachineOptions {
  if (memoryMiB !== undefined) checkInteger('memoryMiB', memoryMiB, 64, maxMemoryMiB);
  if (vcpus !== undefined) checkInteger('vcpus', vcpus, 1, maxVcpus);
  return { memoryMiB, vcpus };
}

export function launchPart({ memory, fillBytes, replay, signal }: LaunchOptions): LaunchOptions {
  return { memory, fillBytes, replay, signal };
}

export interface FanOutPlan {
  forVms: ForkOptions;
  perChild: Overrides[];
  needsNetwork: boolean;
}

/** Splits a fork's options into those for the VMs and what each sandbox is given. */
export function planFanOut(
  options: SandboxForkOptions & MachineOptions,
  ...more: ('strategy' | keyof MachineOptions)[]
): FanOutPlan {
  const names = ['count', 'each', 'envs', 'network', 'limits', ...more, ...launchNames] as const;
  const { envs, settings } = checkOverrides(options, names);
  const { count, each, strategy, network, limits } = options;
  if (each !== undefined && typeof each !== 'function') throw wrongType('each', 'a function', each);
  const perChild: Overrides[] = [];
  const identify = (index: number): ChildOptions => {
    const given = each?.(index) ?? {};
    if (given instanceof Promise) throw wrongType('each', 'a function that is not async', each);
    const { envs: own, ...rest } = checkOptions('The result of each', given, ['id', 'envs', ...childNames]);
    perChild.push({ envs: { ...envs, ...checkEnvs(own) }, settings });
    return rest;
  };
  const common = { ...launchPart(options), count, ...(strategy !== undefined && { strategy }) };
  const children = checkFanOut({ ...common, network, limits, each: identify }, 'strategy');
  const forVms = { ...common, each: (index: number) => children[index] };
  return { forVms, perChild, needsNetwork: children.some((child) => child.network) };
}
