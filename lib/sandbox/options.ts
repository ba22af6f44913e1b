import { checkOptions, wrongType } from '../base/arguments.js';
import type { CaptureOptions, ForkOptions, LaunchOptions, VmIdentity, WaitOptions } from '../index.js';
import { checkFanOut } from '../vm/options.js';
import { type AgentLimits, checkDuration, checkEnvs, checkLimits, defaultLimits } from './agent/settings.js';

/** Children and snapshots inherit these. */
export interface SandboxSettings extends AgentLimits {
  /** The sandbox is killed this long after it is created, forked or woken. Default: 0, for never. */
  lifetimeMs: number;
  /** When the image's after-fork hook is killed. Default: 60 000. */
  hookTimeoutMs: number;
}

export interface SandboxOptions extends Partial<SandboxSettings>, WaitOptions {
  /** Added to the variables that later commands get. Running processes keep theirs. */
  envs?: Record<string, string>;
}

export interface SandboxIdentity extends VmIdentity {
  /** Added to the fork's own `envs`. */
  envs?: Record<string, string>;
}

export interface SandboxCreateOptions extends SandboxOptions, VmIdentity, LaunchOptions {}

export interface SandboxWakeOptions extends Partial<SandboxSettings>, LaunchOptions {}

export interface SandboxRestoreOptions extends SandboxOptions, LaunchOptions {
  /** From 1 to 1000. Default: 1. */
  count?: number;
  /** It is called for all children before anything else happens. */
  each?: (index: number) => SandboxIdentity | undefined;
}

export interface SandboxForkOptions extends SandboxRestoreOptions, CaptureOptions {}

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

export function launchPart({ memory, fillBytes, replay, signal }: LaunchOptions): LaunchOptions {
  return { memory, fillBytes, replay, signal };
}

/** Splits a fork's options into those for the VMs and what each sandbox is given. */
export function planFanOut(options: SandboxForkOptions, ...more: 'strategy'[]): [ForkOptions, Overrides[]] {
  const { envs, settings } = checkOverrides(options, ['count', 'each', 'envs', ...more, ...launchNames]);
  const { count, each, strategy } = options;
  if (each !== undefined && typeof each !== 'function') throw wrongType('each', 'a function', each);
  const perChild: Overrides[] = [];
  const identify = (index: number): VmIdentity => {
    const given = checkOptions('The result of each', each?.(index) ?? {}, ['envs', 'name', 'metadata']);
    perChild.push({ envs: { ...envs, ...checkEnvs(given.envs) }, settings });
    return { name: given.name, metadata: given.metadata };
  };
  const common = { ...launchPart(options), count, ...(strategy !== undefined && { strategy }) };
  const identities = checkFanOut({ ...common, each: identify }, ...more);
  return [{ ...common, each: (index) => identities[index] }, perChild];
}
