import { existsSync } from 'node:fs';
import type { Command } from 'commander';
import type { MemoryMode } from '../../index.js';
import { forEach } from '../batch.js';
import { action, type Context, examples, openStore } from '../context.js';
import { call, callIfRunning } from '../holder/client.js';
import { holderPaths } from '../holder/paths.js';
import { listVms, type VmEntry } from '../inventory.js';
import { labelOf } from '../names.js';
import { memoryModeOption } from '../options.js';
import { formatAge, formatBytes, formatMetadata, shortId, table } from '../text.js';

export function addList(program: Command): void {
  program
    .command('ls')
    .aliases(['list', 'ps'])
    .description('list the running and suspended VMs')
    .option('-a, --all', 'also those that have ended, and how')
    .option('-q, --quiet', 'print only their ids')
    .addHelpText('after', examples('vmfork ls', 'vmfork ls --all --json'))
    .action(action(list));
}

export function addSuspend(program: Command): void {
  program
    .command('suspend')
    .description('save VMs to disk and end their processes; start wakes them')
    .argument('[vm...]', 'names, ids or patterns')
    .option('--all', 'every running VM')
    .addHelpText('after', examples('vmfork suspend box', 'vmfork suspend --all', 'vmfork start box'))
    .action(
      action(async (context, words: string[], { all }: { all?: boolean }) => {
        const vms = (await select(context, words, all)).filter(({ state }) => !all || state === 'running');
        return forEach(context, vms, 'Suspending', async ({ id, state }) => {
          if (state !== 'suspended') await call(context, 'suspend', { id });
        });
      }),
    );
}

export function addKill(program: Command): void {
  program
    .command('kill')
    .description('end VMs, or discard suspended ones; their children run on')
    .argument('[vm...]', 'names, ids or patterns')
    .option('--all', 'every running and suspended VM')
    .option('-f, --force', 'stop the guest at once, even if it hangs or is being saved')
    .addHelpText('after', examples('vmfork kill box', "vmfork kill 'try-*'", 'vmfork kill --all'))
    .action(
      action(async (context, words: string[], { all, force }: { all?: boolean; force?: boolean }) =>
        forEach(context, await select(context, words, all), 'Killing', async ({ id, endedAt }) => {
          if (!endedAt) await call(context, 'kill', { id, force });
        }),
      ),
    );
}

export function addRollback(program: Command): void {
  program
    .command('rollback')
    .description('take a running VM back to a snapshot; it keeps its id and name')
    .argument('<vm>')
    .argument('<snapshot>')
    .addOption(memoryModeOption())
    .addHelpText('after', examples('vmfork snapshot create box before', 'vmfork rollback box before'))
    .action(
      action(
        async (context, vm: string, to: string, { memoryMode }: { memoryMode?: MemoryMode | 'auto' }) => {
          context.output.progress(`Rolling back ${vm}`);
          const rolled = await call(context, 'rollback', { vm, to, memory: memoryMode });
          await context.output.result(rolled, [rolled.id]);
          context.output.remark(`Rolled ${labelOf(rolled)} back to ${to}.`);
        },
      ),
    );
}

function select(context: Context, words: string[], all = false): Promise<VmEntry[]> {
  if (all === words.length > 0)
    throw new TypeError(`Name the VMs, or give --all${all ? ', but not both' : ''}.`);
  return call(context, 'select', { words: all ? undefined : words });
}

/** It starts no holder. */
async function list(context: Context, { all, quiet }: { all?: boolean; quiet?: boolean }): Promise<void> {
  const { output, signal } = context;
  await using store = await openStore(context);
  const held = await callIfRunning(context, 'held', null);
  const vms = await listVms(store, held ?? [], { ended: all, signal });
  await output.result(vms, () => (quiet ? vms.map(({ id }) => id) : tabulate(vms)));
  if (quiet || all) return;
  // A holder that leaves in good order takes its socket with it.
  const hasCrashed = !held && existsSync(holderPaths(context.dir).socket);
  if (hasCrashed) output.remark('The last holder died, and its running VMs with it. See "vmfork ls --all".');
  else if (vms.length === 0) output.remark('No VM is running or suspended. See "vmfork start --help".');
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
