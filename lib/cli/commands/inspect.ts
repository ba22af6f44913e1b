import type { Command } from 'commander';
import { unless } from '../../base/errors.js';
import type { VmEntry } from '../../daemon/inventory.js';
import { pickOne, preferringLatest, shortId } from '../../daemon/names.js';
import type { Metadata, SnapshotInfo } from '../../index.js';
import { action, type Context, examples, openStore } from '../context.js';
import { call } from '../daemon.js';
import { formatBytes, formatMs, plain, table, toJson } from '../text.js';
import { collectMetadata } from '../values.js';
import { listWithoutStarting } from './list.js';

export function addInspect(program: Command): void {
  program
    .command('inspect')
    .description('print all that is known of a VM or a snapshot, as JSON')
    .argument('<vm-or-snapshot>')
    .addHelpText('after', examples('vmfork inspect box', 'vmfork inspect box | jq .metrics'))
    .action(action(inspect));
}

export function addMeta(program: Command): void {
  program
    .command('meta')
    .description('show or set the metadata of a VM or a snapshot, such as a reward')
    .argument('<vm-or-snapshot>', 'a VM may have ended')
    .argument('[key=value...]', 'as for --meta', collectMetadata)
    .option('--replace', 'remove the other keys')
    .addHelpText('after', examples('vmfork meta try-3 reward=0.75', 'vmfork meta try-3'))
    .action(action(meta));
}

export function addStats(program: Command): void {
  program
    .command('stats')
    .description('show what the running VMs and the store cost this machine')
    .addHelpText('after', examples('vmfork stats', 'vmfork stats --json'))
    .action(action(stats));
}

async function inspect(context: Context, word: string): Promise<void> {
  const found = await find(context, word);
  await using store = await openStore(context);
  const { signal, output } = context;
  const hasGuest = 'state' in found && found.state === 'running' && found.sandbox;
  const facts =
    'state' in found
      ? {
          runs: await store.lineage.find({ vm: found.id }, { signal }),
          metrics: hasGuest
            ? await call(context, 'metrics', { vm: found.id }).catch(unless('UNSUPPORTED_VERSION'))
            : undefined,
        }
      : { record: await store.lineage.get(found.id, { signal }) };
  await output.result({ ...found, ...facts }, () => toJson({ ...found, ...facts }, 2).split('\n'));
}

async function meta(
  context: Context,
  word: string,
  given: Metadata | [] | undefined,
  { replace }: { replace?: boolean },
): Promise<void> {
  const { id } = await find(context, word);
  const changes = Array.isArray(given) ? undefined : given;
  await using store = await openStore(context);
  const { signal, output } = context;
  const { metadata } = await (changes || replace
    ? store.lineage.update(id, changes ?? {}, { replace, signal })
    : store.lineage.get(id, { signal }));
  await output.result(metadata, () =>
    Object.entries(metadata).map(([key, value]) => `${plain(key)}=${toJson(value)}`),
  );
}

async function stats(context: Context): Promise<void> {
  const all = await call(context, 'stats', {});
  const rows = all.vms.map((vm) => [
    shortId(vm.id),
    vm.name ?? '-',
    formatMs(vm.cpuMs),
    ...[vm.memoryBytes, vm.privateBytes, vm.sharedBytes].map(formatBytes),
  ]);
  await context.output.result(all, () =>
    rows.length > 0 ? table([['ID', 'NAME', 'CPU', 'MEMORY', 'PRIVATE', 'SHARED'], ...rows]) : [],
  );
  const available =
    all.availableBytes === undefined ? '' : `, and ${formatBytes(all.availableBytes)} of memory is left`;
  context.output.remark(`The store takes ${formatBytes(all.store.bytes)}${available}.`);
}

async function find(context: Context, word: string): Promise<VmEntry | SnapshotInfo> {
  const [vms] = await listWithoutStarting(context, true);
  await using store = await openStore(context);
  const candidates = [...preferringLatest(vms), ...(await store.snapshots.list({ signal: context.signal }))];
  const found = pickOne<VmEntry | SnapshotInfo>(word, candidates, 'VM or snapshot');
  return vms.find(({ id }) => id === found.id) ?? found;
}
