import { Command, CommanderError, Option } from 'commander';
import { version } from '../base/version.js';
import { addCommands } from './commands/index.js';
import { examples } from './context.js';
import { exitCodes } from './failures.js';
import { plainLines } from './text.js';

/** Runs one command, and gives the exit code. */
export async function runProgram(args: readonly string[]): Promise<number> {
  // Each write learns of a closed pipe through its own callback.
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {});
  try {
    await (await buildProgram(args)).parseAsync(args, { from: 'user' });
    return Number(process.exitCode ?? 0);
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    return error.exitCode === 0 || error.exitCode === exitCodes.exec ? error.exitCode : exitCodes.usage;
  }
}

export async function buildProgram(args: readonly string[]): Promise<Command> {
  const program = new Command('vmfork')
    .description('Fork running Firecracker microVMs.')
    .option('--dir <path>', 'the store (default: VMFORK_DIR, or vmfork in the XDG data directory)')
    .option('--firecracker <path>', 'the binary (default: VMFORK_FIRECRACKER, PATH or the cache)')
    .addOption(new Option('--simulator', 'run the probe guest without KVM').conflicts('firecracker'))
    .option('--json', 'print JSON')
    .exitOverride()
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({
      outputError: (text, write) => {
        const message = text.replace(/^error: /, '').trimEnd();
        const json = JSON.stringify({ error: { code: 'USAGE', message } });
        write(`${plainLines(args.includes('--json') ? json : `vmfork: ${message}`)}\n`);
      },
    });
  // Otherwise "exec box python --version" would print ours.
  if (!args.includes('exec')) program.version(version);
  program.addHelpText(
    'after',
    examples(
      'vmfork demo',
      'vmfork build python:3.12-slim --name python',
      'vmfork start python --name box',
      "vmfork exec $(vmfork fork box -n 16) -- python3 -c 'import random; print(random.random())'",
      'vmfork tree',
    ),
  );
  await addCommands(program, args);
  program.helpCommand('help [command]', 'show how a command is used, with examples');
  return program;
}
