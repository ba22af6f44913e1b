import type { Command } from 'commander';
import { hasCode, VmforkError } from '../../base/errors.js';
import { DaemonClient } from '../../daemon/client.js';
import { checkIsPrivate, daemonPaths } from '../../daemon/paths.js';
import { type AdminCalls, type ArgsIn, askAdmin, type ResultIn } from '../../fleet/calls.js';
import { action, type Context, examples } from '../context.js';
import { exitCodes } from '../failures.js';
import { counted, formatBytes, plain, table } from '../text.js';
import { parseName } from '../values.js';

export function addHosts(program: Command): void {
  program
    .command('hosts')
    .description("list the fleet's hosts")
    .option('-a, --all', 'also those that have left or died in the last day')
    .addHelpText('after', examples('vmfork hosts', 'vmfork hosts --all --json'))
    .action(
      action(async (context, { all }: { all?: boolean }) => {
        const hosts = await ask(context, 'hosts', { all });
        const size = (mib: number): string => formatBytes(mib * 2 ** 20);
        const rows = hosts.map((host) => [
          ...[host.name, host.id, host.hasLease || host.state === 'dead' ? host.state : 'silent'],
          ...[
            String(host.sandboxes),
            size(host.reservedMiB),
            size(host.capacityMiB),
            size(host.availableMiB),
          ],
          ...[host.version, host.origin],
        ]);
        const head = [
          'NAME',
          'ID',
          'STATE',
          'SANDBOXES',
          'RESERVED',
          'CAPACITY',
          'AVAILABLE',
          'VMFORK',
          'RUNS',
        ];
        await context.output.result(hosts, () => table([head, ...rows.map((row) => row.map(plain))]));
      }),
    );
}

export function addDrain(program: Command): void {
  program
    .command('drain')
    .description("move a host's sandboxes to the others, and give it no more")
    .argument('[host]', 'a name or an id (default: this host)')
    .option('--cancel', 'let it take sandboxes again')
    .addHelpText('after', examples('vmfork drain', 'vmfork drain node-3', 'vmfork drain node-3 --cancel'))
    .action(
      action(async (context, host: string | undefined, { cancel }: { cancel?: boolean }) => {
        const { output } = context;
        output.progress('Draining');
        const report = await ask(context, 'drain', { host, cancel });
        const { moved, paused, failed } = report;
        await output.result(report, [...moved, ...paused]);
        for (const { id, message } of failed) output.note(`vmfork: ${id} is still there. ${message}`);
        if (!cancel) output.remark(`Moved ${counted(moved.length, 'sandbox', 'sandboxes')}.`);
        if (paused.length > 0)
          output.remark(`${paused.length} found no other host, and wake on their next request.`);
        return failed.length > 0 ? exitCodes.failed : 0;
      }),
    );
}

export function addPublish(program: Command): void {
  program
    .command('publish')
    .description('make an image or a snapshot of this host a template of the fleet')
    .argument('<snapshot>', 'a name or an id, in the store or in the bucket')
    .option('--name <name>', "the fleet's name for it (default: its own)", parseName)
    .option('--replace', 'take the name over from another snapshot')
    .option('--no-rehearse', 'do not run a copy to find the pages that a start needs first')
    .addHelpText('after', examples('vmfork build python:3.12-slim --name python', 'vmfork publish python'))
    .action(
      action(
        async (context, snapshot: string, flags: { name?: string; replace?: boolean; rehearse: boolean }) => {
          context.output.progress(`Uploading ${snapshot}`);
          const info = await ask(context, 'publish', { snapshot, ...flags });
          await context.output.result(info, [info.id]);
        },
      ),
    );
}

async function ask<Name extends keyof AdminCalls>(
  { dir, signal }: Context,
  name: Name,
  args: ArgsIn<AdminCalls, Name>,
): Promise<ResultIn<AdminCalls, Name>> {
  const paths = daemonPaths(dir);
  await checkIsPrivate(paths);
  using client = new DaemonClient(paths.fleetSocket);
  return await askAdmin(client, name, args, { signal }).catch((error: Error) => {
    if (!hasCode(error.cause, 'ENOENT', 'ENOTDIR', 'ECONNREFUSED')) throw error;
    const message = `No host of a fleet serves ${dir}. Run this where "vmfork serve --database" runs, with its --dir.`;
    throw new VmforkError('NOT_FOUND', message);
  });
}
