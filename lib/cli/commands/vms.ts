import type { Command } from 'commander';
import type { VmEntry } from '../../daemon/inventory.js';
import { labelOf } from '../../daemon/names.js';
import type { MemoryMode } from '../../index.js';
import { forEach } from '../batch.js';
import { action, type Context, examples } from '../context.js';
import { call } from '../daemon.js';
import { memoryModeOption } from '../options.js';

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
          if (state !== 'suspended') await call(context, 'suspend', { vm: id });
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
          if (!endedAt) await call(context, 'kill', { vm: id, force });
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

async function select(context: Context, words: string[], all = false): Promise<VmEntry[]> {
  if (all === words.length > 0)
    throw new TypeError(`Name the VMs, or give --all${all ? ', but not both' : ''}.`);
  const vms = await call(context, 'listVms', { select: all ? undefined : words });
  return vms.filter(({ state }) => !all || state !== 'elsewhere');
}
