// Options that several commands share.
import { Option } from 'commander';
import type { ArgsOf } from '../daemon/client.js';
import type { MemoryMode, Metadata, NetworkOptions } from '../index.js';
import {
  collect,
  collectMetadata,
  collectVariable,
  integerFrom,
  parseDuration,
  parseName,
} from './values.js';

export interface ChildFlags extends NetworkFlags {
  count?: number;
  name?: string;
  meta?: Metadata;
  memoryMode?: MemoryMode | 'auto';
  env?: Record<string, string>;
  lifetime?: number;
}

export interface NetworkFlags {
  network?: boolean;
  allow?: string[];
  deny?: string[];
}

export function metadataOption(): Option {
  return new Option('--meta <key=value>', 'metadata for the lineage; repeatable').argParser(collectMetadata);
}

export function variableOption(): Option {
  const description = 'a variable for commands, or with a name alone the one of this shell; repeatable';
  return new Option('-e, --env <name=value>', description).argParser(collectVariable);
}

export function memoryModeOption(): Option {
  return new Option('--memory-mode <mode>', 'how memory is loaded').choices([
    'auto',
    'shared',
    'lazy',
    'mapped',
  ]);
}

export function strategyOption(): Option {
  return new Option('--strategy <strategy>', 'how memory is captured').choices(['auto', 'live', 'copy']);
}

export function childOptions(): Option[] {
  return [
    new Option('-n, --count <vms>', 'how many VMs (default: 1)').argParser(integerFrom(1, 1000)),
    new Option('--name <name>', 'several get name-1, name-2 and so on').argParser(parseName),
    metadataOption(),
    variableOption(),
    new Option('--lifetime <duration>', 'kill each sandbox after this long').argParser(parseDuration),
    memoryModeOption(),
    ...networkOptions(),
    new Option('--no-network', 'close the network that it would inherit'),
  ];
}

export function toChildArgs(flags: ChildFlags): Omit<ArgsOf<'fork'>, 'vm' | 'strategy'> {
  const { count, name, meta: metadata, memoryMode: memory, env: envs, lifetime: lifetimeMs } = flags;
  return { count, name, metadata, memory, envs, lifetimeMs, network: toNetwork(flags) };
}

export function networkOptions(): Option[] {
  return [
    new Option('--network', 'give the guest a network; needs root'),
    new Option(
      '--allow <destination>',
      'a network that may reach this range or host name too; repeatable',
    ).argParser(collect),
    new Option('--deny <range>', 'a network that may not reach this range; repeatable').argParser(collect),
  ];
}

export function toNetwork({ network, allow, deny }: NetworkFlags): boolean | NetworkOptions | undefined {
  if (network === false && (allow || deny))
    throw new TypeError('Give --no-network, or --allow and --deny, but not both.');
  return allow || deny ? { allow, deny } : network;
}

/** Refuses options that would be ignored. */
export function refuseOptions<Options>(
  options: Options,
  names: (keyof Options & string)[],
  why: string,
): void {
  const given = names.find((name) => options[name] !== undefined);
  if (!given) return;
  const flag = given.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
  throw new TypeError(`--${flag} has no effect ${why}. Leave it out.`);
}
