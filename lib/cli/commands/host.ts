import type { Command } from 'commander';
import { VmforkError } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import type { DownloadProgress, HostCheck, Installation, KernelInstallation } from '../../index.js';
import { action, type Context, examples, library } from '../context.js';
import { exitCodeFor, exitCodes, reportFailure } from '../failures.js';
import type { Output, Paint } from '../output.js';
import { formatBytes, plain } from '../text.js';

interface SetupOptions {
  kernel: boolean;
  kernelVersion?: string;
  kernelSha256?: string;
}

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
    .description("download the official Firecracker release and a guest kernel into this user's cache")
    .argument('[version]', 'a release number (default: the one that vmfork is tested with)')
    .option('--no-kernel', 'install only Firecracker')
    .option('--kernel-version <version>', "the guest kernel's series or version (default: 6.18)")
    .option('--kernel-sha256 <digest>', 'refuse a guest kernel that has another SHA-256')
    .addHelpText(
      'after',
      examples(
        'vmfork setup',
        'vmfork setup --no-kernel',
        'VMFORK_FIRECRACKER_MIRROR=https://mirror.example/firecracker vmfork setup 1.16.1',
      ),
    )
    .action(action(setup));
}

async function setup(context: Context, version: string | undefined, options: SetupOptions): Promise<number> {
  const { output, signal } = context;
  if (!options.kernel && (options.kernelVersion ?? options.kernelSha256) !== undefined) {
    throw new TypeError('--no-kernel cannot go with --kernel-version or --kernel-sha256.');
  }
  const installation = await install(context, version);
  let [kernel, exitCode]: [KernelInstallation | undefined, number] = [undefined, 0];
  if (options.kernel && lacksKernelMirror(process.env, options)) {
    output.note(
      'No guest kernel was downloaded, since only Firecracker has a mirror. Set VMFORK_KERNEL_MIRROR to get one, or pass --no-kernel.',
    );
  } else if (options.kernel) {
    try {
      kernel = await installGuestKernel(context, options);
    } catch (error) {
      throwIfAborted(signal);
      if (!(error instanceof VmforkError)) throw error;
      const message = `${error.message} Firecracker is ready. To do without a guest kernel, run "vmfork setup --no-kernel".`;
      reportFailure(output, new VmforkError(error.code, message, { cause: error }));
      exitCode = exitCodeFor(error);
    }
  }
  await output.result({ ...installation, kernel }, [plain(installation.firecracker)]);
  return exitCode;
}

/** Whoever mirrors Firecracker may be unable or unwilling to reach the official servers. */
export function lacksKernelMirror(env: NodeJS.ProcessEnv, options: SetupOptions): boolean {
  const isAskedFor = (options.kernelVersion ?? options.kernelSha256) !== undefined;
  return Boolean(env.VMFORK_FIRECRACKER_MIRROR) && !env.VMFORK_KERNEL_MIRROR && !isAskedFor;
}

export async function install({ output, signal }: Context, version?: string): Promise<Installation> {
  const onProgress = showDownload(output, 'Firecracker');
  const { installFirecracker } = await library();
  const installation = await installFirecracker({ version, signal, onProgress });
  output.endProgress();
  output.remark(`Firecracker ${installation.version} ${outcomeOf(installation)}.`);
  return installation;
}

async function installGuestKernel(
  { output, signal }: Context,
  { kernelVersion: version, kernelSha256: sha256 }: SetupOptions,
): Promise<KernelInstallation> {
  const onProgress = showDownload(output, 'the guest kernel');
  const { installKernel } = await library();
  const kernel = await installKernel({ version, sha256, signal, onProgress }).finally(() =>
    output.endProgress(),
  );
  output.remark(`The guest kernel ${kernel.version} ${outcomeOf(kernel)}.`);
  return kernel;
}

function showDownload(output: Output, name: string): (progress: DownloadProgress) => void {
  output.progress(`Downloading ${name}`);
  return ({ receivedBytes, totalBytes }) => {
    const total = totalBytes === undefined ? '' : ` of ${formatBytes(totalBytes)}`;
    output.progress(`Downloading ${name}: ${formatBytes(receivedBytes)}${total}`);
  };
}

function outcomeOf({ downloaded }: { downloaded: boolean }): string {
  return downloaded ? 'is installed, and its checksum is right' : 'was installed already';
}
