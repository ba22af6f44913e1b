import { existsSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';
import { type Command, Option } from 'commander';
import { listVms, type VmEntry } from '../../daemon/inventory.js';
import { fits, pickOne, shortId } from '../../daemon/names.js';
import { daemonPaths } from '../../daemon/paths.js';
import type { Metadata } from '../../index.js';
import { action, type Context, examples, openStore } from '../context.js';
import { callIfRunning } from '../daemon.js';
import { formatAge, formatBytes, formatMetadata, table } from '../text.js';
import { collectMetadata } from '../values.js';

interface ListOptions {
  all?: boolean;
  quiet?: boolean;
  state?: string;
  name?: string;
  meta?: Metadata;
  from?: string;
}

const liveStates = ['running', 'suspended', 'elsewhere'];

export function addList(program: Command): void {
  program
    .command('ls')
    .aliases(['list', 'ps'])
    .description('list the running and suspended VMs')
    .option('-a, --all', 'also those that have ended, and how')
    .option('-q, --quiet', 'print only their ids')
    .optionsGroup('Only those that match all of:')
    .addOption(
      new Option('--state <state>', 'this state').choices([
        ...liveStates,
        'killed',
        'exited',
        'failed',
        'lost',
      ]),
    )
    .option('--name <pattern>', 'this name, in which * stands for any text')
    .option('--meta <key=value>', 'this metadata; repeatable', collectMetadata)
    .option('--from <snapshot>', 'first started from this snapshot')
    .addHelpText(
      'after',
      examples('vmfork ls', 'vmfork ls --all --json', 'vmfork kill $(vmfork ls -q --meta reward=0)'),
    )
    .action(action(list));
}

/** It starts no daemon. Gives whether one runs, too. */
export async function listWithoutStarting(context: Context, ended: boolean): Promise<[VmEntry[], boolean]> {
  const served = await callIfRunning(context, 'listVms', { ended });
  if (served) return [served, true];
  await using store = await openStore(context);
  return [await listVms(store, [], { ended, signal: context.signal }), false];
}

async function list(context: Context, options: ListOptions): Promise<void> {
  const { output } = context;
  const { quiet, state, name, meta = {}, all = state !== undefined && !liveStates.includes(state) } = options;
  const [listed, isServed] = await listWithoutStarting(context, all);
  const from = options.from && (await snapshotId(context, options.from, listed));
  const vms = listed.filter(
    (vm) =>
      (state === undefined || vm.state === state) &&
      (from === undefined || vm.from === from) &&
      (name === undefined ||
        vm.name === name ||
        (vm.name !== null && name.includes('*') && fits(vm.name, name))) &&
      Object.entries(meta).every(([key, value]) => isDeepStrictEqual(vm.metadata[key], value)),
  );
  await output.result(vms, () => (quiet ? vms.map(({ id }) => id) : tabulate(vms)));
  if (quiet || all) return;
  // A daemon that leaves in good order takes its socket with it.
  const hasCrashed = !isServed && existsSync(daemonPaths(context.dir).socket);
  if (hasCrashed) output.remark('The last daemon died, and its running VMs with it. See "vmfork ls --all".');
  else if (listed.length === 0) output.remark('No VM is running or suspended. See "vmfork start --help".');
  else if (vms.length === 0) output.remark('No VM matches.');
}

/** A fork's snapshot is not kept, and is known only from its children. */
async function snapshotId(context: Context, word: string, vms: readonly VmEntry[]): Promise<string> {
  await using store = await openStore(context);
  const unkept = vms.flatMap(({ from }) => (from ? { id: from, name: null } : []));
  return pickOne(word, [...(await store.snapshots.list({ signal: context.signal })), ...unkept], 'snapshot')
    .id;
}

function tabulate(vms: readonly VmEntry[]): string[] {
  if (vms.length === 0) return [];
  const rows = vms.map((vm) => [
    shortId(vm.id),
    vm.name ?? '-',
    vm.simulated ? `${vm.state} (simulated)` : vm.state,
    vm.memoryMiB ? formatBytes(vm.memoryMiB * 2 ** 20) : '-',
    formatAge(vm.createdAt),
    vm.from ? shortId(vm.from) : '-',
    formatMetadata(vm.metadata),
  ]);
  return table([['ID', 'NAME', 'STATE', 'MEMORY', 'AGE', 'FROM', 'METADATA'], ...rows]);
}
