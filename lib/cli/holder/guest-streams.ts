import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { hasCode } from '../../base/errors.js';
import { abortable, ignore } from '../../base/waiting.js';
import {
  type CommandExit,
  CommandExitError,
  type CommandLaunchOptions,
  type CommandLine,
  type PtySize,
} from '../../sandbox/index.js';
import { listVms } from '../inventory.js';
import { pickOne, preferringLatest } from '../names.js';
import type { Call } from './call.js';
import type { StreamName } from './channel.js';
import type { Guest } from './fleet.js';

export interface ExecArgs extends Pick<CommandLaunchOptions, 'cwd' | 'user' | 'envs' | 'timeoutMs'> {
  vm: string;
  /** A terminal without one runs a shell. */
  cmd?: CommandLine;
  terminal?: PtySize;
}

/** A guest never waits for its console, so a follower that falls this far behind misses some. */
const maxUnsentBytes = 2 ** 22;

export async function exec(call: Call, { vm, cmd, terminal, ...launch }: ExecArgs): Promise<CommandExit> {
  const { fleet, signal } = call;
  const guest = await fleet.guestOf(await fleet.find(vm), signal);
  const options = { ...launch, timeoutMs: launch.timeoutMs ?? 0, signal };
  if (terminal) return runOnTerminal(call, guest, { ...options, ...terminal, cmd });

  await using command = await guest.commands.spawn(cmd as CommandLine, options);
  const relay = async (stream: StreamName, source: Readable): Promise<void> => {
    for await (const chunk of source) await call.emit(stream, chunk);
  };
  // A command need not read its input.
  pipeline(call.input(), command.stdin).catch(ignore);
  const [exit] = await Promise.all([
    command.wait(),
    relay('stdout', command.stdout),
    relay('stderr', command.stderr),
  ]);
  return exit;
}

async function runOnTerminal(
  call: Call,
  { pty }: Guest,
  options: CommandLaunchOptions & PtySize & { cmd: CommandLine | undefined },
): Promise<CommandExit> {
  let lateSize: PtySize | undefined;
  call.onResize = (size) => {
    lateSize = size;
  };
  await using shell = await pty.create({ ...options, onData: (bytes) => call.emit('stdout', bytes) });
  call.onResize = (size) => void pty.resize(shell.pid, size).catch(ignore);
  if (lateSize) call.onResize(lateSize);
  const type = async (): Promise<void> => {
    const patient = { requestTimeoutMs: 0, signal: call.signal };
    for await (const chunk of call.input()) await pty.sendInput(shell.pid, chunk, patient);
    // A terminal has no end but Ctrl-D, and the first of them only ends an unfinished line.
    await pty.sendInput(shell.pid, '\x04\x04', patient);
  };
  type().catch(ignore);
  const { exitCode, signal } = await shell.wait().catch((error) => {
    if (error instanceof CommandExitError) return error;
    throw error;
  });
  return { exitCode, signal };
}

export async function logs(call: Call, args: { vm: string; follow?: boolean }): Promise<{ id: string }> {
  const { fleet, signal } = call;
  const vm = await fleet.find(args.vm).catch((error) => {
    if (!hasCode(error, 'NOT_FOUND', 'INVALID_STATE')) throw error;
  });
  if (!vm) {
    const entry = pickOne(args.vm, preferringLatest(await listVms(fleet.store, [], { ended: true })), 'VM');
    if (entry.state === 'elsewhere') fleet.held(entry);
    await call.emit('stdout', await fleet.consoles.read(entry.id));
    return { id: entry.id };
  }
  const pass = (chunk: Buffer): void => {
    if (call.unsentBytes < maxUnsentBytes) call.emit('stdout', chunk).catch(ignore);
  };
  pass(vm.console.recent());
  if (args.follow && vm.state === 'running') {
    vm.console.on('data', pass);
    await fleet.consoles.closed(vm, signal).finally(() => vm.console.off('data', pass));
  }
  return { id: vm.id };
}

export async function send(
  { fleet, signal }: Call,
  { vm, text }: { vm: string; text: string },
): Promise<{ id: string }> {
  const { id, console } = await fleet.find(vm);
  const written = new Promise<void>((resolve, reject) => {
    console.write(text, (error) => (error ? reject(error) : resolve()));
  });
  await abortable(written, signal);
  return { id };
}
