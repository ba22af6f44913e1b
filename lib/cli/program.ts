import { Command, CommanderError, Option } from 'commander';
import { version } from '../base/version.js';
import { addBench } from './commands/bench.js';
import { addBuild } from './commands/build.js';
import { addLogs, addSend } from './commands/console.js';
import { addCopy } from './commands/copy.js';
import { addDemo } from './commands/demo.js';
import { addExec } from './commands/exec.js';
import { addDrain, addHosts, addPublish } from './commands/fleet.js';
import { addForward } from './commands/forward.js';
import { addDoctor, addSetup } from './commands/host.js';
import { addInspect, addMeta, addStats } from './commands/inspect.js';
import { addList } from './commands/list.js';
import { addServe } from './commands/serve.js';
import { addSnapshot } from './commands/snapshot.js';
import { addFork, addStart } from './commands/start.js';
import { addTree } from './commands/tree.js';
import { addKill, addRollback, addSuspend } from './commands/vms.js';
import { examples } from './context.js';
import { exitCodes } from './failures.js';
import { plainLines } from './text.js';

/** Runs one command, and gives the exit code. */
export async function runProgram(args: readonly string[]): Promise<number> {
  // Each write learns of a closed pipe through its own callback.
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {});
  try {
    await buildProgram(args).parseAsync(args, { from: 'user' });
    return Number(process.exitCode ?? 0);
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    return error.exitCode === 0 || error.exitCode === exitCodes.exec ? error.exitCode : exitCodes.usage;
  }
}

export function buildProgram(args: readonly string[]): Command {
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
  program.commandsGroup('VMs:');
  for (const add of [
    addStart,
    addFork,
    addList,
    addInspect,
    addStats,
    addMeta,
    addSuspend,
    addRollback,
    addKill,
  ])
    add(program);
  program.commandsGroup('Guests:');
  addExec(program, args);
  for (const add of [addCopy, addForward, addLogs, addSend]) add(program);
  program.commandsGroup('The store:');
  for (const add of [addBuild, addSnapshot, addTree]) add(program);
  program.commandsGroup('A fleet:');
  for (const add of [addHosts, addDrain, addPublish]) add(program);
  program.commandsGroup('This machine:');
  for (const add of [addServe, addDemo, addDoctor, addSetup]) add(program);
  addBench(program, args);
  program.helpCommand('help [command]', 'show how a command is used, with examples');
  return program;
}
