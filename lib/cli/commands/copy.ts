import { stat } from 'node:fs/promises';
import { type Command, Option } from 'commander';
import { unless, VmforkError } from '../../base/errors.js';
import { type Named, pickOne } from '../../daemon/names.js';
import { attemptEach } from '../batch.js';
import { action, type Context, examples } from '../context.js';
import { download } from '../copy/download.js';
import { Tally } from '../copy/tally.js';
import { upload } from '../copy/upload.js';
import { call } from '../daemon.js';
import { parseBytes } from '../values.js';

interface CopyOptions {
  user?: string;
  maxSize?: number;
}

/** A VM, and a path in it. */
type Target = Named & { path: string };

const defaultMaxBytes = 2 ** 35;

export function addCopy(program: Command): void {
  program
    .command('cp')
    .description('copy files and directories into or out of sandboxes')
    .usage('[options] <source...> <destination>')
    .argument('<paths...>', "a guest's path is vm:path; write one of the host's that has a colon as ./a:b")
    .option('-u, --user <user>', "who owns the new files in the guest (default: the image's USER)")
    .option('--max-size <size>', 'stop after this much in all (default: 32G)', parseBytes)
    .addOption(new Option('-r, --recursive', 'directories are always copied').hideHelp())
    .addHelpText(
      'after',
      examples(
        'vmfork cp src box:/work/',
        'vmfork cp box:/work/result.json .',
        "vmfork cp task.txt 'try-*:/tmp'",
      ),
    )
    .action(action(copy));
}

async function copy(context: Context, paths: string[], { user, maxSize }: CopyOptions): Promise<number> {
  const [sources, destination] = [paths.slice(0, -1), paths.at(-1) as string];
  const to = inGuest(destination);
  const remote = sources.flatMap((source) => inGuest(source) ?? []);
  if (sources.length === 0 || remote.length !== (to ? 0 : sources.length)) {
    throw new TypeError('Copy from the host to a VM, or back, as in: vmfork cp notes.txt box:/tmp');
  }
  if (
    sources.length > 1 &&
    !to &&
    !destination.endsWith('/') &&
    !(await stat(destination).catch(unless('ENOENT', 'ENOTDIR')))?.isDirectory()
  ) {
    throw new VmforkError(
      'INVALID_FILE',
      `${destination} is not a directory. Name one, or end it with a slash.`,
    );
  }
  const tally = new Tally(context.output, maxSize ?? defaultMaxBytes);
  const targets: Target[] = to ? await select(context, to) : [];
  for (const source of remote) targets.push(pickOne(source.vm, await select(context, source), 'VM'));
  const { done, reportFailures } = await attemptEach(context, targets, ({ id, path }) => {
    const there = { vm: id, path, owner: user };
    return to ? upload(context, sources, there, tally) : download(context, there, destination, tally);
  });
  if (done.length > 0) await context.output.result({ files: tally.files, bytes: tally.bytes }, []);
  return reportFailures();
}

async function select(context: Context, { vm, path }: { vm: string; path: string }): Promise<Target[]> {
  return (await call(context, 'listVms', { select: [vm] })).map(({ id, name }) => ({ id, name, path }));
}

/** As for scp, a colon counts only before the first slash. */
function inGuest(word: string): { vm: string; path: string } | undefined {
  const [, vm, path] = /^([^/:]+):(.*)$/s.exec(word) ?? [];
  return vm === undefined ? undefined : { vm, path: path || '.' };
}
