// The command as a client of its store's daemon, which it starts if need be.
import { spawn } from 'node:child_process';
import { resolve } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { type FlatError, hasCode, reviveError, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { linkSignals } from '../base/scope.js';
import { version } from '../base/version.js';
import { abortable, deferred, optional, throwIfAborted, withTimeout } from '../base/waiting.js';
import { otherVersion } from '../daemon/api/failures.js';
import { headers } from '../daemon/api/routes.js';
import {
  type ArgsOf,
  type CallName,
  type CallOptions,
  DaemonClient,
  type ResultOf,
} from '../daemon/client.js';
import type { Binary } from '../daemon/hosts.js';
import { checkIsPrivate, daemonPaths, lockTimeoutMs } from '../daemon/paths.js';
import type { Context } from './context.js';

type Caller = Pick<Context, 'dir' | 'signal'>;

export interface Extras {
  input?: AsyncIterable<Uint8Array>;
  binary?: Binary;
}

/** `options` are for the one request that an abort is to undo. */
type Conversation<Result> = (client: DaemonClient, options: CallOptions) => Promise<Result>;

const greetingTimeoutMs = 60_000;
const maxStarts = 5;
const pollMs = 10;

export function call<Name extends CallName>(
  caller: Caller,
  name: Name,
  args: ArgsOf<Name>,
  extras?: Extras,
): Promise<ResultOf<Name>> {
  return converse(caller, (client, options) => client.call(name, args, options), extras);
}

/** Gives nothing if no daemon runs. */
export async function callIfRunning<Name extends CallName>(
  caller: Caller,
  name: Name,
  args: ArgsOf<Name>,
): Promise<ResultOf<Name> | undefined> {
  using client = await connect(caller);
  return await client
    ?.call(name, args, { signal: caller.signal })
    .catch((error) => (error.unstarted ? undefined : explain(caller, error)));
}

/** An abort waits until the request has been undone. What had already succeeded is given as usual. */
export async function converse<Result>(
  caller: Caller,
  talk: Conversation<Result>,
  { input, binary }: Extras = {},
): Promise<Result> {
  using client = await connectOrStart(caller);
  using stop = linkSignals(caller.signal);
  const [request, done] = [newId('request'), new AbortController()];
  stop.signal.addEventListener('abort', () => void optional(cancel(client, request, done.signal)));
  let inputFailure: unknown;
  async function* guardedInput(): AsyncGenerator<Uint8Array, void> {
    try {
      yield* input ?? [];
    } catch (error) {
      // Neither an end, which would pass for the whole input, nor a hang-up, which would not wait.
      inputFailure = error;
      stop.abort();
      await abortable(deferred().promise, done.signal);
    }
  }
  const own = {
    [headers.request]: request,
    [headers.sync]: '1',
    ...(binary && { [headers.binary]: encodeURIComponent(JSON.stringify(binary)) }),
  };
  try {
    throwIfAborted(caller.signal);
    return await talk(client, { headers: own, input: guardedInput() });
  } catch (error) {
    return explain(caller, inputFailure ?? error);
  } finally {
    done.abort();
  }
}

/** It may overtake its request, which has a connection of its own. */
async function cancel(client: DaemonClient, request: string, signal: AbortSignal): Promise<void> {
  while (!(await client.call('cancel', { request }, { signal })).found)
    await setTimeout(pollMs, undefined, { signal });
}

async function connectOrStart(caller: Caller): Promise<DaemonClient> {
  // A daemon may be leaving just as we arrive.
  for (let starts = 0; ; starts++) {
    const client = await connect(caller);
    if (client) return client;
    if (starts === maxStarts) throw daemonEnded(caller);
    await startDaemon(caller);
  }
}

/** The connection of its greeting stays open, which keeps an idle daemon from leaving. */
async function connect({ dir, signal }: Caller): Promise<DaemonClient | undefined> {
  const paths = daemonPaths(dir);
  await checkIsPrivate(paths);
  const client = new DaemonClient(paths.socket, { [headers.version]: version });
  const greet = async (): Promise<DaemonClient> => {
    for (;;) {
      try {
        await client.call('health', {}, { signal });
        return client;
      } catch (error) {
        // This means that its queue of connections is full.
        if (!hasCode((error as Error).cause, 'EAGAIN')) throw error;
        await setTimeout(pollMs, undefined, { ref: false });
      }
    }
  };
  try {
    return await withTimeout(
      greet(),
      greetingTimeoutMs,
      () => `The daemon on ${paths.socket} does not answer. See if it is stopped.`,
    );
  } catch (error) {
    client.close();
    const { cause, unstarted } = error as VmforkError;
    if (unstarted || hasCode(cause, 'ENOENT', 'ENOTDIR', 'ECONNREFUSED', 'ECONNRESET', 'EPIPE'))
      return undefined;
    // A process that does not speak HTTP names itself in its first bytes.
    const pid = /"pid":(\d+)/.exec(String((cause as { rawPacket?: Buffer } | undefined)?.rawPacket))?.[1];
    throw pid ? otherVersion(version, { version: 'of an earlier release', pid }) : error;
  }
}

/** Resolves when some daemon listens: this one, or another that won the race. */
async function startDaemon({ dir, signal }: Caller): Promise<void> {
  const main = fileURLToPath(new URL('../daemon/main.js', import.meta.url));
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
    const late = (): string => `The daemon did not start. ${daemonPaths(dir).log} may say why.`;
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

function explain(caller: Caller, error: unknown): never {
  throw hasCode(error, 'CLOSED') && (error as Error).cause ? daemonEnded(caller) : error;
}

function daemonEnded({ dir }: Caller): VmforkError {
  const message = `The daemon ended unexpectedly, or broke off a transfer. "vmfork ls --all" shows what became of its VMs, and ${daemonPaths(dir).log} may say why.`;
  return new VmforkError('CLOSED', message);
}
