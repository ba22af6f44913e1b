import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { reporting } from '../../base/diagnostics.js';
import { hasCode, unless } from '../../base/errors.js';
import { abortable, optional, withTimeout } from '../../base/waiting.js';
import {
  type CommandExit,
  CommandExitError,
  type CommandLaunchOptions,
  type CommandLine,
  type PtySize,
} from '../../sandbox/index.js';
import { listEveryVm } from '../inventory.js';
import { pickOne } from '../names.js';
import type { Call } from './call.js';
import type { StreamName } from './channel.js';
import type { GuestAccess } from './vm-manager.js';

export interface ExecArgs extends Pick<CommandLaunchOptions, 'cwd' | 'user' | 'envs' | 'timeoutMs'> {
  vm: string;
  /** A terminal without one runs a shell. */
  cmd?: CommandLine;
  terminal?: PtySize;
}

/** A guest never waits for its console, so a follower that falls this far behind misses some. */
const maxUnsentBytes = 2 ** 22;
const sendTimeoutMs = 60_000;

export async function exec(call: Call, { vm, cmd, terminal, ...launch }: ExecArgs): Promise<CommandExit> {
  const { manager, signal } = call;
  const guest = await manager.guestOf(await manager.find(vm, signal), signal);
  const options = { ...launch, timeoutMs: launch.timeoutMs ?? 0, signal };
  if (terminal) return runOnTerminal(call, guest, { ...options, ...terminal, cmd });

  await using command = await guest.commands.spawn(cmd as CommandLine, options);
  const relay = async (stream: StreamName, source: Readable): Promise<void> => {
    for await (const chunk of source) await call.emit(stream, chunk);
  };
  // A command need not read its input, and any other failure reaches wait() too.
  optional(pipeline(call.input(), command.stdin));
  const [exit] = await Promise.all([
    command.wait(),
    relay('stdout', command.stdout),
    relay('stderr', command.stderr),
  ]);
  return exit;
}

async function runOnTerminal(
  call: Call,
  { pty }: GuestAccess,
  options: CommandLaunchOptions & PtySize & { cmd: CommandLine | undefined },
): Promise<CommandExit> {
  let lateSize: PtySize | undefined;
  call.onResize = (size) => {
    lateSize = size;
  };
  await using shell = await pty.create({ ...options, onData: (bytes) => call.emit('stdout', bytes) });
  call.onResize = (size) =>
    void pty.resize(shell.pid, size).catch(unless('NOT_FOUND')).catch(reporting('resizing a terminal'));
  if (lateSize) call.onResize(lateSize);
  const type = async (): Promise<void> => {
    const patient = { requestTimeoutMs: 0, signal: call.signal };
    for await (const chunk of call.input()) await pty.sendInput(shell.pid, chunk, patient);
    // A terminal has no end but Ctrl-D, and the first of them only ends an unfinished line.
    await pty.sendInput(shell.pid, '\x04\x04', patient);
  };
  optional(type());
  const { exitCode, signal } = await shell.wait().catch((error) => {
    if (error instanceof CommandExitError) return error;
    throw error;
  });
  return { exitCode, signal };
}

export async function logs(call: Call, args: { vm: string; follow?: boolean }): Promise<{ id: string }> {
  const { manager, signal } = call;
  const vm = await manager.find(args.vm, signal).catch((error) => {
    if (!hasCode(error, 'NOT_FOUND', 'INVALID_STATE')) throw error;
  });
  if (!vm) {
    const entry = pickOne(args.vm, await listEveryVm(manager.store, signal), 'VM');
    if (entry.state === 'elsewhere') manager.held(entry);
    await call.emit('stdout', await manager.consoles.read(entry.id));
    return { id: entry.id };
  }
  const pass = (chunk: Buffer): void => {
    if (call.unsentBytes < maxUnsentBytes) optional(call.emit('stdout', chunk));
  };
  pass(vm.console.recent());
  if (args.follow && vm.state === 'running') {
    vm.console.on('data', pass);
    await manager.consoles.closed(vm, signal).finally(() => vm.console.off('data', pass));
  }
  return { id: vm.id };
}

export async function send(
  { manager, signal }: Call,
  { vm, text }: { vm: string; text: string },
): Promise<{ id: string }> {
  const { id, console } = await manager.find(vm, signal);
  const written = new Promise<void>((resolve, reject) => {
    console.write(text, (error) => (error ? reject(error) : resolve()));
  });
  const complain = (): string => `${id} has not read its console for ${sendTimeoutMs} ms. See if it hangs.`;
  await withTimeout(abortable(written, signal), sendTimeoutMs, complain);
  return { id };
}
