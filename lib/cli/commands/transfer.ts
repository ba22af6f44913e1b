import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { Writable } from 'node:stream';
import { type Command, Option } from 'commander';
import { labelOf, pickSnapshot } from '../../daemon/names.js';
import type { Host, ImportOptions, Metadata, SnapshotInfo } from '../../index.js';
import { action, type Context, examples, library, openStore } from '../context.js';
import { metadataOption, refuseOptions } from '../options.js';
import { formatBytes, plain } from '../text.js';
import { collect, parseBytes, parseName } from '../values.js';

interface ImportFlags {
  name?: string;
  meta?: Metadata;
  replace?: boolean;
  maxSize?: number;
  memoryFile?: string[];
}

export function addExport(group: Command): void {
  group
    .command('export')
    .description("write a snapshot as one archive, or as Firecracker's own files")
    .argument('<snapshot>')
    .argument('<destination>', 'a .tar.gz or .tgz, - for stdout, or else a new directory')
    .addOption(new Option('--format <format>', 'whatever the name').choices(['archive', 'firecracker']))
    .addHelpText(
      'after',
      examples(
        'vmfork snapshot export logged-in logged-in.tar.gz',
        'vmfork snapshot export logged-in - | ssh other vmfork snapshot import -',
      ),
    )
    .action(action(exportSnapshot));
}

export function addImport(group: Command): void {
  group
    .command('import')
    .description("keep an exported snapshot, or one of Firecracker's own")
    .argument('<source>', 'an archive, - for stdin, an exported directory, or a vmstate with --memory-file')
    .option('--memory-file <file>', 'a Full memory file, and then again for each Diff', collect)
    .option('--name <name>', "default: the archive's", parseName)
    .option('--replace', 'take the name over from another snapshot')
    .addOption(metadataOption())
    .option('--max-size <size>', "of an archive's memory and drives (default: 1T)", parseBytes)
    .addHelpText(
      'after',
      examples(
        'vmfork snapshot import logged-in.tar.gz',
        'vmfork snapshot import vm.state --memory-file full.mem --memory-file diff.mem --name legacy',
      ),
    )
    .action(action(importSnapshot));
}

export async function reportKept({ output }: Context, info: SnapshotInfo): Promise<void> {
  await output.result(info, [info.id]);
  output.remark(
    `Kept ${labelOf(info)}: ${formatBytes(info.ownBytes)} of its own, ${formatBytes(info.sharedBytes)} shared.`,
  );
}

async function exportSnapshot(
  context: Context,
  word: string,
  destination: string,
  { format }: { format?: 'archive' | 'firecracker' },
): Promise<void> {
  const { output, signal } = context;
  const isStream = destination === '-';
  if (isStream && (process.stdout.isTTY || output.isJson || format === 'firecracker')) {
    throw new TypeError('- writes an archive to stdout. Redirect that, and leave out --json and --format.');
  }
  // The library would make a directory of that name.
  if (!format && /\.(tar|zip|gz|zst|xz|bz2)$/i.test(destination) && !/\.tar\.gz$/i.test(destination)) {
    throw new TypeError('An archive is a gzip tar. End its name with .tar.gz, or give --format.');
  }
  await using store = await openStore(context);
  const { id, reference } = pickSnapshot(word, await store.snapshots.list({ signal }));
  output.progress(`Exporting ${word}`);
  const target = isStream
    ? new Writable({ write: (chunk, _encoding, done) => void output.write(chunk).then(() => done(), done) })
    : destination;
  const chosen = format ?? (/\.(tar\.gz|tgz)$/i.test(destination) ? 'archive' : undefined);
  const exported = await store.snapshots.export(reference, target, { format: chosen, signal });
  if (!isStream) await output.result({ id, path: destination, ...exported }, [plain(destination)]);
}

async function importSnapshot(context: Context, source: string, flags: ImportFlags): Promise<void> {
  const { output, signal } = context;
  const { name, meta: metadata, replace } = flags;
  const content = await locate(source, flags);
  // Firecracker's own files do not say which release wrote them, so they count as this host's.
  await using store = await ('vmstate' in content ? openHost(context) : openStore(context));
  output.progress(`Importing ${source === '-' ? 'stdin' : source}`);
  try {
    await using snapshot = await store.snapshots.import({ ...content, name, metadata, replace, signal });
    await reportKept(context, await snapshot.info());
  } finally {
    if (source === '-') process.stdin.destroy();
  }
}

async function openHost({ dir, firecracker, signal }: Context): Promise<Host> {
  return (await library()).Host.open({ dir, firecracker, pool: 0, signal });
}

async function locate(source: string, flags: ImportFlags): Promise<ImportOptions> {
  const { memoryFile, maxSize: maxBytes } = flags;
  if (source === '-' && !memoryFile) {
    if (process.stdin.isTTY)
      throw new TypeError('- reads an archive from stdin. Redirect that, or name a file.');
    return { archive: process.stdin, maxBytes };
  }
  if (!memoryFile && !(await stat(source)).isDirectory()) return { archive: source, maxBytes };
  refuseOptions(flags, ['maxSize'], "on Firecracker's own files");
  if (memoryFile) return { vmstate: source, memory: memoryFile };
  return { vmstate: join(source, 'vmstate'), memory: join(source, 'memory') };
}
