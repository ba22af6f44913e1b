import { checkChoice, checkInteger, checkOptions, wrongType } from '../base/arguments.js';
import { isId } from '../base/ids.js';
import { checkFillOptions } from '../memory/options.js';
import { checkMetadata, checkName, type Metadata } from '../store/index.js';
import type { CaptureOptions } from './capture/capture.js';
import { checkEnvironment, type VmEnvironment } from './environment.js';
import type { LaunchOptions } from './restore/memory-choice.js';

export interface VmIdentity {
  /** Need not be unique. A name stands for the latest VM that has it. */
  name?: string;
  /** Goes into the lineage, where it can be updated and filtered on. */
  metadata?: Metadata;
}

export interface ChildOptions extends VmIdentity, VmEnvironment {
  /**
   * `vm-` and 16 hex digits, for a scheduler that records a VM before it starts, or moves it between
   * machines. The caller sees to it that no two VMs have the same. Default: a random one.
   */
  id?: string;
}

export interface RestoreOptions extends LaunchOptions, VmEnvironment {
  /** From 1 to 1000. Default: 1. */
  count?: number;
  /** Gives each child its own options. It is called for all before anything else happens. */
  each?: (index: number) => ChildOptions | undefined;
}

export interface ForkOptions extends RestoreOptions, CaptureOptions {}

export const maxChildren = 1000;
export const childNames = ['name', 'metadata', 'network', 'limits'] as const;
const launchNames = ['memory', 'fillBytes', 'replay', 'signal'] as const;

export function checkIdentity({ name, metadata }: VmIdentity): VmIdentity {
  return {
    name: name === undefined ? undefined : checkName(name),
    metadata: metadata === undefined ? undefined : checkMetadata(metadata),
  };
}

function checkId(id: unknown): string | undefined {
  if (id === undefined || (typeof id === 'string' && isId('vm', id))) return id;
  throw wrongType('id', '"vm-" and 16 hex digits', id);
}

export function checkStrategy({ strategy = 'auto' }: CaptureOptions): void {
  checkChoice('strategy', strategy, ['auto', 'live', 'copy']);
}

export function checkLaunchOptions<Options extends LaunchOptions>(
  options: Options,
  ...more: (keyof Options & string)[]
): Options {
  checkOptions('options', options, [...launchNames, ...more]);
  checkChoice('memory', options.memory ?? 'auto', ['auto', 'shared', 'lazy', 'mapped']);
  checkFillOptions(options);
  return options;
}

/** Gives the options of each child. */
export function checkFanOut(options: ForkOptions, ...more: 'strategy'[]): ChildOptions[] {
  const { count = 1, each } = checkLaunchOptions(options, 'count', 'each', 'network', 'limits', ...more);
  const common = checkEnvironment(options);
  checkStrategy(options);
  if (each !== undefined && typeof each !== 'function') throw wrongType('each', 'a function', each);
  return Array.from({ length: checkInteger('count', count, 1, maxChildren) }, (_, index) => {
    const identity = each?.(index) ?? {};
    if (identity instanceof Promise) throw wrongType('each', 'a function that is not async', each);
    checkOptions('The result of each', identity, ['id', ...childNames]);
    return { id: checkId(identity.id), ...checkIdentity(identity), ...common, ...checkEnvironment(identity) };
  });
}
