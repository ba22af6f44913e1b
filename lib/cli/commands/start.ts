import { resolve } from 'node:path';
import type { Command } from 'commander';
import { flattenError, hasCode, VmforkError } from '../../base/errors.js';
import type { ArgsOf, ResultOf } from '../../daemon/client.js';
import type { Binary } from '../../daemon/hosts.js';
import { endedError, listEveryVm, type VmEntry } from '../../daemon/inventory.js';
import { labelOf, type Named, pickAll, withFormer } from '../../daemon/names.js';
import type { DriveOptions, Strategy } from '../../index.js';
import { probeGuest } from '../../testing/index.js';
import { forEach } from '../batch.js';
import { action, type Context, examples, openStore } from '../context.js';
import { call } from '../daemon.js';
import {
  type ChildFlags,
  childOptions,
  refuseOptions,
  strategyOption,
  toChildArgs,
  toNetwork,
} from '../options.js';
import { counted, formatMs } from '../text.js';
import { collect, integerFrom, parseDuration, parseMiB } from '../values.js';

interface StartOptions extends ChildFlags {
  all?: boolean;
  kernel?: string;
  initrd?: string;
  bootArgs?: string;
  ready?: string;
  readyTimeout?: number;
  memory?: number;
  vcpus?: number;
  drive?: string[];
}

interface Source extends Named {
  isSnapshot?: boolean;
  notSuspended?: VmEntry;
}

const kernelOptions = ['kernel', 'initrd', 'bootArgs', 'ready'] as const;
const bootOptions = [...kernelOptions, 'readyTimeout', 'drive'] as const;

export function addStart(program: Command): void {
  const command = program
    .command('start')
    .summary('start VMs from a snapshot, wake suspended ones, or boot a kernel')
    .description(
      'Start VMs from an image or snapshot, wake suspended ones, or boot a kernel. ' +
        'With none of these it boots the probe guest, a tiny program for trying forks.',
    )
    .argument('[from...]', 'an image or snapshot, or suspended VMs')
    .option('--all', 'wake every suspended VM');
  for (const option of childOptions()) command.addOption(option);
  command
    .option('-m, --memory <size>', "the guest's memory (default: the image's, or 128M)", parseMiB)
    .option('--vcpus <count>', "its processors (default: the image's, or 1)", integerFrom(1, 32))
    .optionsGroup('For booting:')
    .option('--kernel <file>', 'an uncompressed ELF kernel')
    .option('--initrd <file>', 'its initial RAM disk')
    .option('--boot-args <text>', "the kernel's command line")
    .option('--ready <text>', 'console text to wait for; without it, the VM forks by copy')
    .option('--ready-timeout <duration>', 'how long to wait for it (default: 60s)', parseDuration)
    .option('--drive <file>', 'a raw disk, with any of :ro, :root and :copy after it; repeatable', collect)
    .addHelpText(
      'after',
      examples(
        'vmfork start python --name box',
        'vmfork start logged-in -n 8 --name try',
        'vmfork start box                      # wakes it, if it is suspended',
        'vmfork start --kernel vmlinux --drive root.ext4:root:copy -m 1G --ready login:',
        'vmfork --simulator start --name probe # needs neither Firecracker nor KVM',
      ),
    )
    .action(action(start));
}

export function addFork(program: Command): void {
  const command = program
    .command('fork')
    .description('start copies of a running VM, from this instant')
    .argument('<vm>', 'the parent, which runs on');
  for (const option of [...childOptions(), strategyOption()]) command.addOption(option);
  command
    .addHelpText(
      'after',
      examples('vmfork fork box -n 16', 'vmfork fork box --name try --meta plan=b -e SEED=7'),
    )
    .action(
      action(async (context, vm: string, options: ChildFlags & { strategy?: Strategy | 'auto' }) => {
        context.output.progress(`Forking ${vm}`);
        await report(
          context,
          await call(context, 'fork', { ...toChildArgs(options), vm, strategy: options.strategy }),
        );
      }),
    );
}

async function start(context: Context, words: string[], options: StartOptions): Promise<unknown> {
  if (words.length === 0 && !options.all) return boot(context, options);
  if (words.length > 0 && options.all)
    throw new TypeError('Name what to start, or give --all, but not both.');
  refuseOptions(options, [...bootOptions], 'on a snapshot or a suspended VM, whose machine is fixed');
  const [binary, sources] = await Promise.all([findBinary(context), findSources(context, words)]);
  const snapshot = sources.find(({ isSnapshot }) => isSnapshot);
  if (!snapshot) {
    const fixed = ['count', 'name', 'meta', 'env', 'memory', 'vcpus', 'network', 'allow', 'deny'] as const;
    refuseOptions(options, [...fixed], 'on a suspended VM, which wakes as it was');
    const { memory, lifetimeMs } = toChildArgs(options);
    return forEach(context, sources, 'Waking', async ({ id, notSuspended }) => {
      if (notSuspended) throw cannotWake(notSuspended);
      const { woken: _woken, ...vm } = await call(
        context,
        'wake',
        { vm: id, memory, lifetimeMs },
        { binary },
      );
      return vm;
    });
  }
  if (sources.some(({ id }) => id !== snapshot.id)) {
    throw new TypeError('Start from one snapshot at a time. For several VMs from it, give -n.');
  }
  context.output.progress(`Starting from ${labelOf(snapshot)}`);
  return report(
    context,
    await call(
      context,
      'restore',
      {
        ...toChildArgs(options),
        from: snapshot.name ?? snapshot.id,
        memoryMiB: options.memory,
        vcpus: options.vcpus,
      },
      { binary },
    ),
  );
}

async function boot(context: Context, options: StartOptions): Promise<void> {
  refuseOptions(options, ['count', 'env', 'lifetime', 'memoryMode'], 'on a boot, which starts one plain VM');
  const { kernel, initrd, bootArgs, ready } = options;
  if (kernel === undefined) refuseOptions(options, [...kernelOptions], 'without --kernel');
  const guest =
    kernel === undefined
      ? probeGuest
      : { kernel: resolve(kernel), initrd: initrd && resolve(initrd), bootArgs, ready };
  const machine: ArgsOf<'boot'> = {
    ...guest,
    name: options.name,
    metadata: options.meta,
    memoryMiB: options.memory,
    vcpus: options.vcpus,
    readyTimeoutMs: options.readyTimeout,
    drives: options.drive?.map(toDrive),
    network: toNetwork(options),
  };
  context.output.progress('Booting');
  try {
    const started = await call(context, 'boot', machine, { binary: await findBinary(context) });
    await report(context, started, kernel === undefined ? ' with the probe guest' : '');
  } catch (error) {
    if (kernel === undefined && hasCode(error, 'FIRECRACKER_NOT_FOUND', 'KVM_UNAVAILABLE')) {
      (error as Error).message += ' To try vmfork without it, run "vmfork --simulator start".';
    }
    throw error;
  }
}

function toDrive(text: string): DriveOptions {
  const [, path = '', suffix = ''] = /^(.*?)((?::(?:ro|rw|root|copy))*)$/s.exec(text) ?? [];
  const flags = suffix.split(':');
  return {
    path: resolve(path),
    readOnly: flags.includes('ro'),
    root: flags.includes('root'),
    copy: flags.includes('copy'),
  };
}

async function findBinary({ firecracker }: Context): Promise<Binary> {
  const { findFirecracker } = await import('../../firecracker/binary.js');
  const isChosen = firecracker !== undefined;
  try {
    return { path: (await findFirecracker(firecracker)).path, isChosen };
  } catch (error) {
    if (isChosen) throw error;
    return { path: undefined, whyMissing: flattenError(error), isChosen };
  }
}

/** Without words, every suspended VM. */
async function findSources(context: Context, words: string[]): Promise<Source[]> {
  const { signal } = context;
  await using store = await openStore(context);
  const asleep = (await store.listSuspended()).map(({ vm, name }) => ({ id: vm, name }));
  if (words.length === 0) return asleep;
  const kept = (await store.snapshots.list({ signal })).map(({ id, name }) => ({
    id,
    name,
    isSnapshot: true,
  }));
  const sources = await withFormer<Source, Source[]>(
    (others) => pickAll(words, [...kept, ...asleep], 'snapshot or suspended VM', others),
    async () =>
      (await listEveryVm(store, signal)).map((vm) => ({
        ...vm,
        notSuspended: vm.state === 'suspended' ? undefined : vm,
      })),
  ).catch((error): Source[] => {
    const [word = ''] = words;
    // The daemon looks for it in the bucket.
    if (store.remote && words.length === 1 && hasCode(error, 'NOT_FOUND'))
      return [{ id: word, name: word, isSnapshot: true }];
    throw error;
  });
  if (sources.every(({ notSuspended }) => notSuspended))
    throw cannotWake(sources[0]?.notSuspended as VmEntry);
  return sources;
}

function cannotWake(vm: VmEntry): Error {
  if (vm.endedAt) return endedError(vm);
  const message = `${labelOf(vm)} is running already. For a copy of it, use "vmfork fork".`;
  return new VmforkError('INVALID_STATE', message);
}

async function report({ output }: Context, started: ResultOf<'fork'>, guest = ''): Promise<void> {
  const { vms, strategy, timings, fallback } = started;
  await output.result(
    started,
    vms.map(({ id }) => id),
  );
  const [first, last] = [vms[0], vms.at(-1)].map((vm) => vm && labelOf(vm));
  const range = vms[0]?.name ? ` (${first} to ${last})` : '';
  const who = vms.length === 1 ? first : `${counted(vms.length, 'VM')}${range}`;
  const time = timings ? ` in ${formatMs(timings.totalMs as number)}` : '';
  const pause =
    strategy && timings
      ? `, with a ${strategy} capture that paused the parent for ${formatMs(timings.pauseMs as number)}`
      : '';
  output.remark(`Started ${who}${guest}${time}${pause}${vms[0]?.simulated ? ' (simulated)' : ''}.`);
  if (fallback) output.remark(fallback);
}
