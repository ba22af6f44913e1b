import { spawn } from 'node:child_process';
import { resolve } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { reporting } from '../../base/diagnostics.js';
import { type FlatError, hasCode, rethrow, reviveError, VmforkError } from '../../base/errors.js';
import { connectUnix } from '../../base/unix-socket.js';
import { abortable, deferred, throwIfAborted, withTimeout } from '../../base/waiting.js';
import type { PtySize } from '../../sandbox/index.js';
import type { Context } from '../context.js';
import { version } from '../version.js';
import { Channel, type StreamName } from './channel.js';
import type { Operations } from './operations.js';
import { checkIsPrivate, holderPaths, lockTimeoutMs } from './paths.js';

export type ArgsOf<Name extends keyof Operations> = Parameters<Operations[Name]>[1];
export type ResultOf<Name extends keyof Operations> = Awaited<ReturnType<Operations[Name]>>;
type Caller = Pick<Context, 'dir' | 'signal'>;

export interface Streams {
  input?: AsyncIterable<Uint8Array>;
  /** The next output waits for it. */
  onOutput?: (bytes: Buffer, stream: StreamName) => unknown;
  /** Is given the function that reports a terminal's new size. */
  onStart?: (resize: (size: PtySize) => void) => void;
}

const greetingTimeoutMs = 60_000;
const maxStarts = 5;

/** Has the store's holder do something, after starting one if need be. An abort waits until it has been undone. */
export async function call<Name extends keyof Operations>(
  caller: Caller,
  name: Name,
  args: ArgsOf<Name>,
  streams: Streams = {},
): Promise<ResultOf<Name>> {
  // A holder may be leaving just as we arrive.
  for (let starts = 0; ; starts++) {
    const channel = await connect(caller);
    if (channel) return converse(caller, channel, name, args, streams) as Promise<ResultOf<Name>>;
    if (starts === maxStarts) throw holderEnded(caller);
    await startHolder(caller);
  }
}

/** Gives nothing if no holder runs. */
export async function callIfRunning<Name extends keyof Operations>(
  caller: Caller,
  name: Name,
  args: ArgsOf<Name>,
): Promise<ResultOf<Name> | undefined> {
  const channel = await connect(caller);
  return channel && (converse(caller, channel, name, args, {}) as Promise<ResultOf<Name>>);
}

async function connect({ dir, signal }: Caller): Promise<Channel | undefined> {
  const paths = holderPaths(dir);
  await checkIsPrivate(paths);
  let channel: Channel | undefined;
  const silence = (): string => `The holder on ${paths.socket} does not answer. See if it is stopped.`;
  for (const deadline = performance.now() + greetingTimeoutMs; !channel; ) {
    throwIfAborted(signal);
    if (performance.now() > deadline)
      throw new VmforkError('TIMEOUT', silence(), { timeoutMs: greetingTimeoutMs });
    try {
      channel = new Channel(await connectUnix(paths.socket));
    } catch (error) {
      if (hasCode(error, 'ENOENT', 'ENOTDIR', 'ECONNREFUSED', 'ECONNRESET')) return undefined;
      // EAGAIN means that its queue of connections is full.
      await (hasCode(error, 'EAGAIN') ? setTimeout(10) : rethrow(error));
    }
  }
  try {
    const [hello] =
      (await withTimeout(abortable(channel.receive(), signal), greetingTimeoutMs, silence)) ?? [];
    if (hello?.type !== 'hello') return void channel.close();
    if (hello.version === version) return channel;
    const message = `This is vmfork ${version}, and the holder of ${dir} is ${hello.version}. Run "kill ${hello.pid}", which suspends its VMs, and then "vmfork start --all".`;
    throw new VmforkError('UNSUPPORTED_VERSION', message);
  } catch (error) {
    channel.close();
    throw error;
  }
}

/** Resolves when some holder listens: this one, or another that won the race. */
async function startHolder({ dir, signal }: Caller): Promise<void> {
  const main = fileURLToPath(new URL('main.js', import.meta.url));
  const env = { ...process.env };
  for (const name of ['VMFORK_NATIVE_DIR', 'VMFORK_RUN_DIR']) env[name] &&= resolve(env[name]);
  const child = spawn(process.execPath, [main, dir], {
    cwd: '/',
    env,
    detached: true,
    stdio: ['ignore', 'ignore', 'ignore', 'ipc'],
  });
  const report = deferred<{ error?: FlatError }>();
  child.once('message', report.resolve).once('error', report.reject);
  child.once('disconnect', () => report.resolve({})).unref();
  try {
    const late = (): string => `The holder did not start. ${holderPaths(dir).log} may say why.`;
    const { error } = await withTimeout(
      abortable(report.promise, signal),
      lockTimeoutMs + greetingTimeoutMs,
      late,
    );
    if (error) throw reviveError(error);
  } finally {
    if (child.connected) child.disconnect();
  }
}

async function converse(
  caller: Caller,
  channel: Channel,
  name: string,
  args: unknown,
  { input, onOutput, onStart }: Streams,
): Promise<unknown> {
  const { signal } = caller;
  const chunks = input?.[Symbol.asyncIterator]();
  let ownFailure: unknown;
  const cancel = (): void => void channel.send({ type: 'cancel' });
  const fail = (error: unknown): void => {
    ownFailure ??= error;
    cancel();
  };
  const sendInput = async (): Promise<void> => {
    const next = await chunks?.next();
    await (next && !next.done
      ? channel.send({ type: 'input' }, next.value)
      : channel.send({ type: 'input-end' }));
  };
  signal.addEventListener('abort', cancel);
  try {
    throwIfAborted(signal);
    await channel.send({ type: 'call', name, args });
    onStart?.((size) => void channel.send({ type: 'resize', ...size }));
    for (let frame = await channel.receive(); frame; frame = await channel.receive()) {
      const [message, body] = frame;
      if (message.type === 'more') sendInput().catch(fail);
      else if (message.type === 'stdout' || message.type === 'stderr') {
        if (ownFailure || signal.aborted) continue;
        await abortable((async () => onOutput?.(body, message.type as StreamName))(), signal).catch(fail);
      } else if (ownFailure) throw ownFailure;
      else if (message.type === 'result') return message.value;
      else if (message.type === 'failure') throw reviveError(message.error);
    }
    throw holderEnded(caller);
  } finally {
    signal.removeEventListener('abort', cancel);
    channel.close();
    chunks?.return?.().catch(reporting("closing a command's input"));
  }
}

function holderEnded({ dir }: Caller): VmforkError {
  const message = `The holder process ended unexpectedly. "vmfork ls --all" shows what became of its VMs, and ${holderPaths(dir).log} may say why.`;
  return new VmforkError('CLOSED', message);
}
