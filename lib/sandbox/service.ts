import { constants } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, VmforkError } from '../base/errors.js';
import { abortable, type WaitOptions } from '../base/waiting.js';
import type { AgentClient } from './agent/client.js';
import { printable } from './agent/guest-error.js';
import { CommandExitError, type CommandHandle } from './command-handle.js';
import { Commands } from './commands.js';
import type { ReadyCheck, Service } from './service-options.js';

export interface OutputListener {
  /** Gets what a Dockerfile's steps, the set-up commands and the starting service print. */
  onOutput?: (text: string, stream: 'stdout' | 'stderr') => unknown;
}

const pollMs = 100;
/** What Docker gives a container to stop. */
const stopMs = 10_000;
const keptBytes = 2 ** 16;

/** Gives the service's pid once it is ready. One that exits with 0 is taken to have left a daemon. */
export async function startService(
  agent: AgentClient,
  { start, ready, readyTimeoutMs }: Service,
  { onOutput, signal }: OutputListener & WaitOptions,
): Promise<number> {
  const handle = await new Commands(agent).startService(start, {
    maxOutputBytes: keptBytes,
    onStdout: (text) => onOutput?.(text, 'stdout'),
    onStderr: (text) => onOutput?.(text, 'stderr'),
  });
  for (const deadline = performance.now() + readyTimeoutMs; ; ) {
    await abortable(sleep(pollMs), signal);
    const timeoutMs = Math.max(Math.ceil(deadline - performance.now()), 1);
    const complaint =
      ready === undefined ? undefined : await whyNotReady(agent, ready, { timeoutMs, signal });
    await checkAlive(agent, handle);
    if (complaint === undefined) break;
    if (performance.now() < deadline) continue;
    const { stdout, stderr } = handle;
    const message = `The service was not ready after ${readyTimeoutMs} ms. Check start and ready, or raise readyTimeoutMs. ${complaint}\n${printable(stderr.slice(-500))}`;
    throw new VmforkError('TIMEOUT', message.trimEnd(), { timeoutMs: readyTimeoutMs, stdout, stderr });
  }
  await handle.disconnect();
  return handle.pid;
}

/** Ends all that commands have started: with SIGTERM if it is `graceful`, and else or later with SIGKILL. */
export async function stopProcesses(
  agent: AgentClient,
  { graceful, signal }: WaitOptions & { graceful: boolean },
): Promise<void> {
  const { SIGTERM, SIGKILL } = constants.signals;
  const killAt = performance.now() + (graceful ? stopMs : 0);
  let number = graceful ? SIGTERM : SIGKILL;
  for (; await agent.signalAll(number, { signal }); number = performance.now() < killAt ? 0 : SIGKILL) {
    if (performance.now() > killAt + agent.limits.requestTimeoutMs) {
      throw new VmforkError(
        'TIMEOUT',
        'A process in the guest outlives SIGKILL. Look for a mount on which it hangs.',
      );
    }
    await abortable(sleep(pollMs / 10), signal);
  }
}

async function checkAlive(agent: AgentClient, handle: CommandHandle): Promise<void> {
  if (handle.exitCode === undefined && handle.error === undefined) return;
  const result = await handle.wait().catch((error) => {
    throw error instanceof CommandExitError ? error.about('The service') : error;
  });
  if (await agent.signalAll(0)) return;
  const message =
    'The service exited with 0 and left nothing running. Give start a command that goes on, or use setup.';
  throw new VmforkError('COMMAND_FAILED', message, { ...result });
}

async function whyNotReady(
  agent: AgentClient,
  ready: ReadyCheck,
  { timeoutMs, signal }: WaitOptions & { timeoutMs: number },
): Promise<string | undefined> {
  try {
    if (typeof ready === 'object' && 'port' in ready)
      (await agent.connectPort(ready.port, { signal })).destroy();
    else await new Commands(agent).run(ready, { timeoutMs, signal });
    return undefined;
  } catch (error) {
    const isAnswer =
      hasCode(error, 'COMMAND_FAILED', 'TIMEOUT') || (error as VmforkError).systemCode === 'ECONNREFUSED';
    if (!isAnswer) throw error;
    return (error as Error).message;
  }
}
