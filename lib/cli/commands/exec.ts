import { PassThrough, type Readable } from 'node:stream';
import { type Command, Option } from 'commander';
import widthOf from 'fast-string-width';
import { hasCode, VmforkError } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import { whyNotRunning } from '../../daemon/inventory.js';
import { labelOf, type Named } from '../../daemon/names.js';
import type { CommandExit, PtySize } from '../../sandbox/index.js';
import { action, type Context, examples } from '../context.js';
import { call } from '../daemon.js';
import { exitCodes, reportFailure, toFailure } from '../failures.js';
import { type Launch, runInGuest } from '../guest-command.js';
import { Collected, type GuestOutput, Passed, Prefixed } from '../guest-output.js';
import { variableOption } from '../options.js';
import { pad, plain } from '../text.js';
import { parseDuration } from '../values.js';

interface ExecOptions {
  command?: string;
  tty?: boolean;
  stdin: boolean;
  env?: Record<string, string>;
  workdir?: string;
  user?: string;
  timeout?: number;
}

type Outcome = Named & CommandExit & { error?: unknown };

const dashesHint = "Put -- before the guest's command, as in: vmfork exec box -- ls -l";

export function addExec(program: Command, args: readonly string[]): void {
  program
    .command('exec')
    .description('run a command in sandboxes, with its input, output and exit code')
    .usage('[options] <vm...> -- <program> [arguments...]')
    .argument('<words...>', 'names, ids or patterns of VMs, and after -- the command, which no shell sees')
    .option('-c, --command <script>', "run this with the guest's shell")
    .option('-t, --tty', 'give it a terminal; without a command, a shell')
    .addOption(new Option('-i, --interactive', 'stdin is always passed on').hideHelp())
    .option('-n, --no-stdin', 'give it no input')
    .addOption(variableOption())
    .option('-w, --workdir <path>', "where it starts (default: the image's WORKDIR)")
    .option('-u, --user <user>', "a name or number, optionally with :group (default: the image's USER)")
    .option('--timeout <duration>', 'kill it after this long (default: never)', parseDuration)
    .showHelpAfterError(args.includes('--json') ? false : dashesHint)
    .exitOverride((error) => {
      throw Object.assign(error, { exitCode: error.exitCode && exitCodes.exec });
    })
    .addHelpText(
      'after',
      examples(
        'vmfork exec box -- python3 --version',
        'vmfork exec box -- python3 - < script.py',
        "vmfork exec 'box-*' -c 'make test 2>&1 | tail -1'",
        'vmfork exec -t box',
      ),
    )
    .action(
      action(
        (context, words: string[], options: ExecOptions) => exec(context, args, words, options),
        exitCodes.exec,
      ),
    );
}

async function exec(
  context: Context,
  args: readonly string[],
  words: string[],
  options: ExecOptions,
): Promise<number> {
  const [named, cmd] = split(args, words, options);
  const { env: envs, workdir: cwd, user, timeout: timeoutMs } = options;
  const launch = { cmd, envs, cwd, user, timeoutMs };
  const vms = await call(context, 'listVms', { select: named }).catch((error: Error) => {
    // In "exec box sh -c ls", the -c was meant for sh.
    if (hasCode(error, 'NOT_FOUND') && named.length > 1 && !args.includes('--'))
      error.message += ` ${dashesHint}`;
    throw error;
  });
  const [first] = vms;
  const isUsable = (vm: (typeof vms)[number]): unknown =>
    vm.state === 'running' || vm.interrupted || vm.wakesOnRequest;
  if (first && !vms.some(isUsable)) throw whyNotRunning(first);
  try {
    if (!options.tty) {
      // A pattern's output has one form, however many VMs it matches today.
      const isOne = vms.length === 1 && !named.some((word) => word.includes('*'));
      return await runInAll(context, vms, launch, { isOne, hasInput: options.stdin });
    }
    if (vms.length > 1 || context.output.isJson) throw new TypeError('-t takes one VM, and no --json.');
    return await runOnTerminal(context, vms[0] as Named, launch, options.stdin);
  } finally {
    // A read that is under way would keep this process alive.
    process.stdin.destroy();
  }
}

/** The parser drops the `--`, so its place is found in the words as they were typed. */
function split(
  args: readonly string[],
  words: string[],
  { command, tty }: ExecOptions,
): [string[], Launch['cmd']] {
  const dashes = args.indexOf('--');
  const unmarked = command === undefined ? 1 : words.length;
  const count = dashes < 0 ? unmarked : words.length - (args.length - dashes - 1);
  const [vms, argv] = [words.slice(0, Math.max(count, 0)), words.slice(count)];
  const usage = (problem: string): TypeError => new TypeError(`${problem}, as in: vmfork exec box -- ls -l`);
  if (vms.length === 0) throw usage('Name a VM before the --');
  if (command !== undefined && argv.length > 0) throw usage('Give -c or a command after --, but not both');
  if (command === undefined && argv.length === 0 && !tty) throw usage('Give a command');
  // In "exec box ls -t", the -t was meant for ls.
  if (dashes < 0 && argv.some((word, index) => word !== args.at(index - argv.length))) {
    throw usage('Put -- before a command that has options');
  }
  return [vms, command ?? (argv.length > 0 ? argv : undefined)];
}

async function runInAll(
  context: Context,
  vms: readonly Named[],
  launch: Launch,
  { isOne, hasInput }: { isOne: boolean; hasInput: boolean },
): Promise<number> {
  const { output, signal } = context;
  const source = hasInput && (isOne || !process.stdin.isTTY) ? process.stdin.setMaxListeners(0) : undefined;
  const width = Math.max(...vms.map((vm) => widthOf(plain(labelOf(vm)))));
  const run = async ({ id, name }: Named): Promise<Outcome> => {
    const label = pad(plain(labelOf({ id, name })), width);
    const sink: GuestOutput = output.isJson
      ? new Collected()
      : isOne
        ? new Passed(output)
        : new Prefixed(output, label);
    const input = source && copyOf(source);
    const exit = await runInGuest(context, id, launch, {
      input,
      onOutput: (bytes, stream) => sink.write(bytes, stream),
    })
      .catch((error) => ({ exitCode: exitCodeOfLaunch(error), error }))
      .finally(() => input?.destroy());
    return { id, name, ...exit, ...(await sink.end()) };
  };
  const outcomes = await Promise.all(vms.map(run));
  throwIfAborted(signal);
  await output.result(
    outcomes.map(({ error, ...outcome }) => ({ ...outcome, error: error && toFailure(error) })),
    [],
  );
  const failed = outcomes.filter(({ exitCode }) => exitCode !== 0);
  for (const { error, ...vm } of output.isJson ? [] : failed) {
    if (error) reportFailure(output, error, isOne ? undefined : labelOf(vm));
    else if (!isOne) output.note(`vmfork: ${labelOf(vm)}: exit code ${vm.exitCode}`);
  }
  return failed[0]?.exitCode ?? 0;
}

/** Each VM gets all of the input, at the pace of the slowest that still runs. */
function copyOf(source: Readable): Readable {
  const copy = new PassThrough();
  source.on('error', (error) => copy.destroy(error));
  // A pipe that loses a destination stops, although the others have room.
  return source
    .pipe(copy)
    .on('close', () => setImmediate(() => source.listenerCount('data') > 0 && source.resume()));
}

/** As in a shell, and as `timeout` does. */
function exitCodeOfLaunch(error: unknown): number {
  const codes: Partial<Record<string, number>> = {
    TIMEOUT: 124,
    PERMISSION_DENIED: 126,
    FILE_NOT_FOUND: 127,
  };
  return (error instanceof VmforkError && codes[error.code]) || exitCodes.exec;
}

async function runOnTerminal(
  context: Context,
  { id }: Named,
  launch: Launch,
  hasInput: boolean,
): Promise<number> {
  const { stdin, stdout } = process;
  const size = (): PtySize => ({ cols: stdout.columns || 80, rows: stdout.rows || 24 });
  const isRaw = hasInput && stdin.isTTY;
  let failure: unknown;
  if (isRaw) stdin.setRawMode(true);
  const exit = await runInGuest(
    context,
    id,
    { ...launch, terminal: size() },
    {
      input: hasInput ? copyOf(stdin) : undefined,
      onOutput: (bytes) => context.output.write(bytes),
      onStart: (resize) => stdout.on('resize', () => resize(size())),
    },
  ).catch((error) => {
    failure = error;
  });
  if (isRaw) stdin.setRawMode(false);
  if (exit) return exit.exitCode;
  throwIfAborted(context.signal);
  reportFailure(context.output, failure);
  return exitCodeOfLaunch(failure);
}
