import { Argument, type Command, Option } from 'commander';
import { unless } from '../../base/errors.js';
import {
  labelOf,
  type Named,
  pickSnapshot,
  pickSnapshots,
  preferringLatest,
  shortId,
  withFormer,
} from '../../daemon/names.js';
import type { ByteRange, Metadata, SnapshotInfo, Store, Strategy } from '../../index.js';
import { attemptEach, forEach } from '../batch.js';
import { action, type Context, examples, openStore } from '../context.js';
import { call } from '../daemon.js';
import { exitCodes } from '../failures.js';
import { metadataOption, strategyOption } from '../options.js';
import { counted, formatAge, formatBytes, formatMetadata, plain, table } from '../text.js';
import { parseDuration, parseName } from '../values.js';
import { addPush, collectRemote, listRemote, removeRemote } from './remote.js';
import { addExport, addImport, reportKept } from './transfer.js';

interface CreateOptions {
  name?: string;
  meta?: Metadata;
  replace?: boolean;
  strategy?: Strategy | 'auto';
}

type Entry = Named & { isRemoved?: boolean };

const shownRanges = 20;

export function addSnapshot(program: Command): void {
  const group = program
    .command('snapshot')
    .alias('snapshots')
    .description('create, list, remove, compare, verify, export, import and push snapshots')
    .addHelpText('after', examples('vmfork snapshot create box logged-in', 'vmfork start logged-in -n 4'));
  group
    .command('create')
    .description("keep a running VM's memory and disks as they are now")
    .argument('<vm>', 'it runs on')
    .addArgument(new Argument('[name]', 'default: its id').argParser(parseName))
    .option('--name <name>', 'the same', parseName)
    .option('--replace', 'take the name over from another snapshot')
    .addOption(metadataOption())
    .addOption(strategyOption())
    .addHelpText('after', examples('vmfork snapshot create box logged-in --meta step=3'))
    .action(action(create));
  group
    .command('ls')
    .alias('list')
    .description('list the kept snapshots, images among them')
    .option('-q, --quiet', 'print only their ids')
    .option('--remote', 'those in the bucket')
    .addHelpText('after', examples('vmfork snapshot ls'))
    .action(action(list));
  group
    .command('rm')
    .alias('delete')
    .description('remove snapshots; their descendants and running VMs are not harmed')
    .argument('<snapshot...>', 'names, ids or patterns')
    .option('--remote', 'remove whole names from the bucket')
    .addHelpText('after', examples('vmfork snapshot rm logged-in', "vmfork snapshot rm 'step-*'"))
    .action(action(remove));
  group
    .command('diff')
    .description('show the memory and the disks in which two snapshots differ')
    .argument('<a>')
    .argument('<b>')
    .option('-a, --all', `print every range, not only the first ${shownRanges}`)
    .addHelpText('after', examples('vmfork snapshot diff before after'))
    .action(action(diff));
  group
    .command('verify')
    .description('read every page of snapshots, and name what is damaged')
    .argument('[snapshot...]', 'names, ids or patterns (default: all)')
    .addHelpText('after', examples('vmfork snapshot verify', 'vmfork snapshot verify logged-in --json'))
    .action(action(verify));
  addExport(group);
  addImport(group);
  addPush(group);
  group
    .command('gc')
    .description('remove what killed processes left behind, trim the cache and compact')
    .option(
      '--history <age>',
      'also forget the lineage of what has ended and is older than this',
      parseDuration,
    )
    .addOption(new Option('--remote', 'free what nothing names in the bucket').conflicts('history'))
    .option('--dry-run', 'only say what would go')
    .addHelpText('after', examples('vmfork snapshot gc --dry-run', 'vmfork snapshot gc --history 7d'))
    .action(action(collectGarbage));
}

async function create(
  context: Context,
  vm: string,
  given: string | undefined,
  options: CreateOptions,
): Promise<void> {
  const { name = given, meta: metadata, replace, strategy } = options;
  if (given !== undefined && name !== given) throw new TypeError('Give the snapshot one name.');
  context.output.progress(`Saving ${vm}`);
  await reportKept(context, await call(context, 'snapshot', { vm, name, metadata, replace, strategy }));
}

async function list(
  context: Context,
  { quiet, remote }: { quiet?: boolean; remote?: boolean },
): Promise<void> {
  if (remote) return listRemote(context, quiet);
  await using store = await openStore(context);
  const kept = await store.snapshots.list({ signal: context.signal });
  await context.output.result(kept, () => (quiet ? [...new Set(kept.map(({ id }) => id))] : tabulate(kept)));
  if (kept.length === 0 && !quiet)
    context.output.remark('No snapshot is kept. See "vmfork snapshot create --help".');
}

function tabulate(kept: readonly SnapshotInfo[]): string[] {
  if (kept.length === 0) return [];
  const rows = kept.map(({ id, name, memoryBytes, ownBytes, sharedBytes, keptAt, metadata }) => [
    shortId(id),
    name === null || name === id ? '-' : name,
    ...[memoryBytes, ownBytes, sharedBytes].map(formatBytes),
    formatAge(keptAt),
    formatMetadata(metadata),
  ]);
  return table([['ID', 'NAME', 'MEMORY', 'OWN', 'SHARED', 'AGE', 'METADATA'], ...rows]);
}

/** One that has been removed already has `isRemoved`. */
async function select(
  store: Store,
  words: string[],
  signal: AbortSignal,
): Promise<(Entry & { reference: string })[]> {
  const kept = await store.snapshots.list({ signal });
  const loadRemoved = async (): Promise<Entry[]> => {
    const records = await store.lineage.find({ kind: 'snapshot', kept: false }, { signal });
    const onceKept = records.filter(({ name }) => name !== null);
    return preferringLatest(onceKept.map(({ id, name }) => ({ id, name, isRemoved: true })));
  };
  return withFormer((removed) => pickSnapshots<Entry>(words, kept, removed), loadRemoved);
}

async function remove(context: Context, words: string[], { remote }: { remote?: boolean }): Promise<number> {
  if (remote) return removeRemote(context, words);
  await using store = await openStore(context);
  const chosen = await select(store, words, context.signal);
  // An id takes all of its names with it.
  const doomed = chosen.filter(
    ({ id, reference }) => reference === id || !chosen.some((other) => other.reference === id),
  );
  let freed = 0;
  const code = await forEach(context, doomed, 'Removing', async ({ reference, isRemoved }) => {
    const deleted = isRemoved
      ? undefined
      : await store.snapshots.delete(reference).catch(unless('NOT_FOUND'));
    const removal = deleted ?? { freedBytes: 0 };
    freed += removal.freedBytes;
    return removal;
  });
  context.output.remark(`Freed ${formatBytes(freed)}.`);
  return code;
}

async function diff(context: Context, a: string, b: string, { all }: { all?: boolean }): Promise<void> {
  const { output, signal } = context;
  await using store = await openStore(context);
  const kept = await store.snapshots.list({ signal });
  output.progress('Comparing');
  const difference = await store.snapshots.diff(pickSnapshot(a, kept).id, pickSnapshot(b, kept).id, {
    signal,
  });
  const { ranges, bytes } = difference;
  const shown = all ? ranges : ranges.slice(0, shownRanges);
  const hidden = ranges.length - shown.length;
  await output.result(difference, () => [
    ...shown.map(formatRange),
    ...(hidden > 0 ? [`… and ${hidden} more, which --all prints`] : []),
    bytes === 0
      ? 'Their memory is the same.'
      : `${formatBytes(bytes)} differ, in ${counted(ranges.length, 'range')}.`,
    ...Object.entries(difference.disks)
      .filter(([, disk]) => disk.bytes > 0)
      .map(
        ([name, disk]) =>
          `${name}: ${formatBytes(disk.bytes)} differ, in ${counted(disk.ranges.length, 'range')}.`,
      ),
  ]);
}

function formatRange({ offset, length }: ByteRange): string {
  return `0x${offset.toString(16).padStart(10, '0')}  ${formatBytes(length)}`;
}

async function verify(context: Context, words: string[]): Promise<number> {
  const { output, signal } = context;
  await using store = await openStore(context);
  const chosen: Named[] =
    words.length > 0 ? await select(store, words, signal) : await store.snapshots.list({ signal });
  const { done, reportFailures } = await attemptEach(context, chosen, (snapshot) => {
    output.progress(`Reading ${labelOf(snapshot)}`);
    const verifying = store.snapshots.verify(snapshot.id, { signal });
    // One that is removed meanwhile is no longer among "all".
    return words.length > 0 ? verifying : verifying.catch(unless('NOT_FOUND'));
  });
  const results = done.flatMap(([{ id, name }, verification]) =>
    verification ? [{ id, name, ...verification }] : [],
  );
  const lines = results.flatMap(({ ok, damage, ...snapshot }) => [
    `${ok ? output.paint('green', 'ok     ') : output.paint('red', 'DAMAGED')}  ${plain(labelOf(snapshot))}`,
    ...damage.map(({ part, message }) => `         ${part}: ${plain(message)}`),
  ]);
  await output.result(results, lines);
  if (chosen.length === 0) output.remark('No snapshot is kept.');
  const code = reportFailures();
  return results.every(({ ok }) => ok) ? code : exitCodes.damaged;
}

async function collectGarbage(
  context: Context,
  options: { history?: number; dryRun?: boolean; remote?: boolean },
): Promise<void> {
  const { output, signal } = context;
  const { history, dryRun = false } = options;
  if (options.remote) return collectRemote(context, dryRun);
  await using store = await openStore(context);
  output.progress('Collecting garbage');
  const report = await store.gc({ dryRun, signal });
  const before = Math.max(0, Date.now() - (history ?? 0));
  const pruned =
    history === undefined ? 0 : (await store.lineage.prune({ before }, { dryRun, signal })).removed;
  const [freed, forgot] = dryRun ? ['Would free', 'forget'] : ['Freed', 'forgot'];
  const records = history === undefined ? '' : `, and ${forgot} ${counted(pruned, 'record')}`;
  await output.result({ ...report, pruned, dryRun }, () => [
    ...table(report.removed.map(({ path, bytes }) => [formatBytes(bytes), path])),
    `${freed} ${formatBytes(report.freedBytes)}${records}.`,
  ]);
}
