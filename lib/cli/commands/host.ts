import type { Command } from 'commander';
import type { HostCheck, Installation } from '../../index.js';
import { action, type Context, examples, library } from '../context.js';
import { exitCodes } from '../failures.js';
import type { Paint } from '../output.js';
import { formatBytes, plain } from '../text.js';

const nameWidth = 15;

export function addDoctor(program: Command): void {
  program
    .command('doctor')
    .description('check what works on this machine, and say how to mend the rest')
    .option('--strict', 'fail for any check, not only for those that every VM needs')
    .addHelpText('after', examples('vmfork doctor', 'vmfork doctor --json --dir /srv/vmfork'))
    .action(
      action(async ({ dir, firecracker, output, signal }, { strict }: { strict?: boolean }) => {
        output.progress('Checking this machine');
        const { checkHost } = await library();
        const checks = await checkHost({ dir, firecracker, signal });
        await output.result(checks, () => checks.flatMap((check) => describeCheck(check, output.paint)));
        return checks.some(({ ok, required }) => !ok && (required || strict)) ? exitCodes.host : 0;
      }),
    );
}

export function describeCheck({ name, ok, required, detail, lost, fix }: HostCheck, paint: Paint): string[] {
  const verdict = ok ? paint('green', 'ok  ') : required ? paint('red', 'FAIL') : paint('yellow', 'warn');
  const [first, ...rest] = [...detail.split('\n'), lost && `Lost: ${lost}`, fix && `Fix:  ${fix}`].flatMap(
    (line) => (line ? [plain(line)] : []),
  );
  return [
    `${verdict} ${name.padEnd(nameWidth)}${first}`,
    ...rest.map((line) => ' '.repeat(nameWidth + 5) + line),
  ];
}

export function addSetup(program: Command): void {
  program
    .command('setup')
    .description("download the official Firecracker release into this user's cache")
    .argument('[version]', 'a release number (default: the one that vmfork is tested with)')
    .addHelpText(
      'after',
      examples(
        'vmfork setup',
        'VMFORK_FIRECRACKER_MIRROR=https://mirror.example/firecracker vmfork setup 1.16.1',
      ),
    )
    .action(
      action(async (context, version: string | undefined) => {
        const installation = await install(context, version);
        await context.output.result(installation, [plain(installation.firecracker)]);
      }),
    );
}

export async function install({ output, signal }: Context, version?: string): Promise<Installation> {
  output.progress('Downloading Firecracker');
  const { installFirecracker } = await library();
  const installation = await installFirecracker({
    version,
    signal,
    onProgress: ({ receivedBytes, totalBytes }) => {
      const total = totalBytes === undefined ? '' : ` of ${formatBytes(totalBytes)}`;
      output.progress(`Downloading Firecracker: ${formatBytes(receivedBytes)}${total}`);
    },
  });
  output.endProgress();
  const outcome = installation.downloaded
    ? 'is installed, and its checksum is right'
    : 'was installed already';
  output.remark(`Firecracker ${installation.version} ${outcome}.`);
  return installation;
}
