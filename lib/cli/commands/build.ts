import { type Command, InvalidArgumentError, Option } from 'commander';
import { VmforkError } from '../../base/errors.js';
import { isSimulator } from '../../base/programs.js';
import type { Metadata } from '../../index.js';
import type { ImageDrive, RootKind } from '../../sandbox/index.js';
import { action, type Context, examples, library } from '../context.js';
import { withFlagNames } from '../flag-names.js';
import { metadataOption, type NetworkFlags, networkOptions, toNetwork, variableOption } from '../options.js';
import { displayable, formatBytes } from '../text.js';
import { collect, collectVariable, integerFrom, parseDuration, parseMiB, parseName } from '../values.js';

interface BuildOptions extends NetworkFlags {
  name: string;
  replace?: boolean;
  run?: string[];
  context?: string;
  buildContext?: Record<string, string>;
  buildArg?: Record<string, string>;
  target?: string;
  cache: boolean;
  start?: string;
  entrypoint?: boolean;
  ready?: string;
  readyPort?: number;
  readyTimeout?: number;
  env?: Record<string, string>;
  meta?: Metadata;
  memory?: number;
  vcpus?: number;
  disk?: number;
  drive?: string[];
  kernel?: string;
  modules?: string;
  extraModule?: string[];
  tag?: string;
  root?: RootKind;
  maxSize?: number;
  bootTimeout?: number;
  runTimeout?: number;
  requestTimeout?: number;
}

export function addBuild(program: Command): void {
  const command = program
    .command('build')
    .description('boot a Linux root once, set it up, and keep it as an image for start')
    .argument(
      '<from>',
      'a Dockerfile, a registry reference with its tag, a container archive, a tar or a directory',
    )
    .requiredOption('--name <name>', "the image's name", parseName)
    .option('--replace', 'take the name over, once the build has succeeded')
    .option('--tag <tag>', 'which image to take from an archive of several')
    .option('--run <script>', 'a set-up command for the shell; repeatable', collect)
    .addOption(variableOption())
    .addOption(metadataOption())
    .optionsGroup('For a Dockerfile:')
    .option('--context <directory>', "what COPY reads (default: the Dockerfile's directory)")
    .option(
      '--build-context <name=source>',
      'the source for a name in FROM or --from; repeatable',
      collectSource,
    )
    .option('--build-arg <name=value>', 'a value for ARG; repeatable', collectVariable)
    .option('--target <stage>', 'the stage to build (default: the last)')
    .option('--no-cache', 'run every step again')
    .optionsGroup('A service that its VMs begin with:')
    .option('--start <script>', 'a command for the shell, which runs in the background')
    .addOption(new Option('--entrypoint', "the image's own ENTRYPOINT and CMD").conflicts('start'))
    .option('--ready <script>', 'a command that succeeds once it is ready')
    .addOption(
      new Option('--ready-port <port>', 'a port on which it then listens')
        .argParser(integerFrom(1, 65_535))
        .conflicts('ready'),
    )
    .option('--ready-timeout <duration>', 'how long to wait for that (default: 5m)', parseDuration)
    .optionsGroup('The machine:')
    .option('-m, --memory <size>', "the guest's memory (default: 512M)", parseMiB)
    .option('--vcpus <count>', 'its processors (default: 1)', integerFrom(1, 32))
    .option(
      '--disk <size>',
      'the thin disk for writes, or 0 to keep them in memory (default: 32G)',
      parseDisk,
    )
    .option('--drive <file[:/mount]>', 'a read-only disk that all of its VMs share; repeatable', collect)
    .option(
      '--kernel <file>',
      "a vmlinux, a vmlinuz or a Debian package (default: that of setup, or the host's)",
    )
    .option('--modules <directory>', "the kernel's modules (default: found beside it)")
    .option('--extra-module <name>', 'a further module to load, such as fuse; repeatable', collect)
    .addOption(new Option('--root <device>', 'what the root is on').choices(['pmem', 'block']));
  for (const option of networkOptions()) command.addOption(option);
  command
    .optionsGroup('Limits:')
    .option('--max-size <size>', 'of the unpacked root (default: 32G)', parseMiB)
    .option('--boot-timeout <duration>', 'for the boot (default: 60s)', parseDuration)
    .option(
      '--run-timeout <duration>',
      'for each RUN and set-up command, or 0 for none (default: 30m)',
      parseDuration,
    )
    .option('--request-timeout <duration>', "for each of the agent's replies, in its VMs too", parseDuration)
    .addHelpText(
      'after',
      examples(
        'vmfork build python:3.12-slim --name python',
        "sudo vmfork build python:3.12-slim --name numpy -m 1G --network --run 'pip install numpy'",
        'sudo vmfork build ./Dockerfile --name task --network --entrypoint --ready-port 8000',
        'vmfork build rootfs.tar.gz --name mine --kernel linux-image.deb',
      ),
    )
    .action(action(build));
}

/** The guest lives only as long as the command, so no daemon is needed. */
async function build(
  { dir, firecracker, output, signal }: Context,
  from: string,
  options: BuildOptions,
): Promise<void> {
  const [{ Host }, { buildImage }] = await Promise.all([library(), import('../../sandbox/index.js')]);
  await using host = await Host.open({ dir, firecracker, pool: 0, signal });
  if (isSimulator(host.firecracker.description)) {
    const message = 'The simulator cannot boot Linux, so it cannot build an image. Run "vmfork doctor".';
    throw new VmforkError('UNSUPPORTED', message);
  }
  const { name, replace, vcpus, kernel, modules, root } = options;
  const info = await buildImage(host, {
    ...{ from, name, replace, vcpus, kernel, modules, root, signal },
    tag: options.tag,
    extraModules: options.extraModule,
    context: options.context,
    contexts: options.buildContext,
    buildArgs: options.buildArg,
    target: options.target,
    noCache: options.cache ? undefined : true,
    start: options.start ?? options.entrypoint,
    ready: options.readyPort === undefined ? options.ready : { port: options.readyPort },
    readyTimeoutMs: options.readyTimeout,
    setup: options.run,
    envs: options.env,
    metadata: options.meta,
    memoryMiB: options.memory,
    diskMiB: options.disk,
    drives: options.drive?.map(toDrive),
    network: toNetwork(options),
    maxRootMiB: options.maxSize,
    bootTimeoutMs: options.bootTimeout,
    setupTimeoutMs: options.runTimeout,
    requestTimeoutMs: options.requestTimeout,
    onProgress: ({ step, message }) => {
      output.remark(message);
      // A spinner would wipe out the unfinished lines of a set-up command.
      if (['dockerfile', 'setup', 'service'].includes(step)) output.endProgress();
      else output.progress('Working');
    },
    onOutput: (text) => output.isJson || output.write(displayable(text), process.stderr),
  }).catch((error: Error) => {
    error.message = withFlagNames(error.message, {
      readyTimeoutMs: /service|without start/.test(error.message) ? '--ready-timeout' : '--boot-timeout',
      timeoutMs: '--run-timeout',
    });
    throw error;
  });
  await output.result(info, [info.id]);
  output.remark(`Built ${name}, which takes ${formatBytes(info.ownBytes + info.sharedBytes)}.`);
}

function collectSource(text: string, earlier?: Record<string, string>): Record<string, string> {
  if (!/^[^=]+=./s.test(text)) throw new InvalidArgumentError('Write it as name=source.');
  return collectVariable(text, earlier);
}

function parseDisk(text: string): number {
  return text.trim() === '0' ? 0 : parseMiB(text);
}

function toDrive(text: string): ImageDrive {
  const at = text.indexOf(':/');
  return at < 0 ? { path: text } : { path: text.slice(0, at), mountAt: text.slice(at + 1) };
}
