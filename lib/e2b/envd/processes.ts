// Commands and terminals.
import { setTimeout as sleep } from 'node:timers/promises';
import type { MessageInitShape } from '@bufbuild/protobuf';
import type { HandlerContext, ServiceImpl } from '@connectrpc/connect';
import { hasCode } from '../../base/errors.js';
import type { DaemonClient, ResultOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import type { Services } from '../services.js';
import {
  type Bytes,
  type Launch,
  Process,
  type Report_EndedSchema,
  type ReportSchema,
  type Selector,
  Signal,
  type Terminal,
} from './generated/process_pb.js';
import { guestOf, resolvePath } from './guest.js';
import { type ServerStream, type StreamCall, serverStream } from './server-streams.js';

type Report = MessageInitShape<typeof ReportSchema>;
type Event = ResultOf<'startCommand'>;
type Command = ResultOf<'listCommands'>[number];

/** The guest remembers a command's variables, so its tag outlives the gateway and passes to forks. */
const tagVariable = 'E2B_PROCESS_TAG';
const ownVariables = ['E2B_SANDBOX', 'E2B_SANDBOX_ID', 'E2B_TEMPLATE_ID', tagVariable];
const ping: Report = { event: { kind: { case: 'keepalive', value: {} } } };
const deathTimeoutMs = 5000;
const signalWords: Readonly<Record<string, string>> = { SIGKILL: 'killed', SIGTERM: 'terminated' };

export function processStreams({ daemon }: Services): ServerStream[] {
  return [
    serverStream(Process.method.start, { ping, run: (launch, call) => start(daemon, launch, call) }),
    serverStream(Process.method.connect, { ping, run: ({ process }, call) => follow(daemon, process, call) }),
  ];
}

export function processes({ daemon }: Services): Omit<ServiceImpl<typeof Process>, 'start' | 'connect'> {
  const target = async (
    selector: Selector | undefined,
    call: HandlerContext,
  ): Promise<{ vm: string; pid: number }> => {
    const vm = guestOf(call).id;
    if (selector?.by.case === 'pid') return { vm, pid: selector.by.value };
    return { vm, pid: (await find(daemon, vm, selector, call.signal)).pid };
  };
  const feed = (
    to: { vm: string; pid: number },
    bytes: Bytes | undefined,
    { signal }: HandlerContext,
  ): Promise<object> =>
    daemon.call('sendInput', to, { signal, input: bytes?.stream.value ? [bytes.stream.value] : [] });

  return {
    async list(_nothing, call) {
      const commands = await daemon.call('listCommands', { vm: guestOf(call).id }, { signal: call.signal });
      return {
        processes: commands.map(({ pid, cmd, args, cwd, envs: all }) => {
          const envs = Object.fromEntries(
            Object.entries(all).filter(([name]) => !ownVariables.includes(name)),
          );
          return { pid, tag: all[tagVariable], config: { cmd, args, cwd, envs } };
        }),
      };
    },

    sendInput: async ({ process, input }, call) => feed(await target(process, call), input, call),

    async streamInput(pieces, call) {
      let to: { vm: string; pid: number } | undefined;
      for await (const { kind } of pieces) {
        if (kind.case === 'start') to = await target(kind.value.process, call);
        if (kind.case !== 'data') continue;
        if (!to) throw new ApiError(400, 'The stream has named no process. Send start first.');
        await feed(to, kind.value.input, call);
      }
      return {};
    },

    closeStdin: async ({ process }, call) =>
      daemon.call('sendInput', { ...(await target(process, call)), close: true }, { signal: call.signal }),

    async update({ process, pty }, call) {
      if (!pty) return {};
      return daemon.call(
        'resizeTerminal',
        { ...(await target(process, call)), ...sizeOf(pty) },
        { signal: call.signal },
      );
    },

    async sendSignal({ process, signal: number }, call) {
      const { signal } = call;
      if (number !== Signal.SIGKILL && number !== Signal.SIGTERM) {
        throw new ApiError(400, 'The signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM.');
      }
      const { vm, pid } = await target(process, call);
      const { found } = await daemon.call('signalCommand', { vm, pid, signal: Signal[number] }, { signal });
      if (!found) throw noSuchProcess();
      if (number === Signal.SIGKILL) await waitForEnd(daemon, vm, pid, signal);
      return {};
    },
  };
}

async function start(
  daemon: DaemonClient,
  launch: Launch,
  call: StreamCall<Report>,
): Promise<Report | undefined> {
  const { guest, timeoutMs, signal } = call;
  const { process: program, pty, tag, stdin = true } = launch;
  if (!program?.cmd) throw new ApiError(400, 'The field process.cmd is missing. Name a program.');
  const args = {
    vm: guest.id,
    cmd: [program.cmd, ...program.args],
    user: guest.user,
    cwd: resolvePath(guest, program.cwd ?? ''),
    envs: {
      E2B_SANDBOX: 'true',
      E2B_SANDBOX_ID: guest.id,
      E2B_TEMPLATE_ID: guest.notes.templateID,
      ...program.envs,
      ...(tag && { [tagVariable]: tag }),
    },
    // The guest keeps this time, so it holds after the client has gone.
    timeoutMs: timeoutMs === undefined ? undefined : Math.max(Math.ceil(timeoutMs), 1),
    ...(pty ? { terminal: sizeOf(pty) } : { stdin }),
  };
  const events = await daemon.events('startCommand', args, { signal }).catch((error) => {
    // A missing directory or program. The SDKs would read not_found as a missing sandbox.
    throw hasCode(error, 'FILE_NOT_FOUND') ? new ApiError(400, error.message) : error;
  });
  return relay(events, pty !== undefined, call);
}

async function follow(
  daemon: DaemonClient,
  selector: Selector | undefined,
  call: StreamCall<Report>,
): Promise<Report | undefined> {
  const { guest, signal } = call;
  const { pid, pty } = await find(daemon, guest.id, selector, signal);
  return relay(await daemon.events('followCommand', { vm: guest.id, pid }, { signal }), pty, call);
}

/** Gives the report of the exit, which is the last. Leaving the loop there would cost the connection. */
async function relay(
  events: AsyncIterable<Event>,
  isTerminal: boolean,
  { send }: StreamCall<Report>,
): Promise<Report | undefined> {
  let last: Report | undefined;
  for await (const event of events) {
    if ('exit' in event) last = toReport(event, isTerminal);
    else await send(toReport(event, isTerminal));
  }
  return last;
}

async function find(
  daemon: DaemonClient,
  vm: string,
  selector: Selector | undefined,
  signal: AbortSignal,
): Promise<Command> {
  const by = selector?.by;
  if (!by?.case) throw new ApiError(400, 'The field process is missing. Give a pid or a tag.');
  const found = (await daemon.call('listCommands', { vm, includeFinished: true }, { signal })).findLast(
    ({ pid, envs }) => (by.case === 'pid' ? pid : envs[tagVariable]) === by.value,
  );
  if (!found) throw noSuchProcess();
  return found;
}

/** Clients expect that a killed process is no longer listed. */
async function waitForEnd(daemon: DaemonClient, vm: string, pid: number, signal: AbortSignal): Promise<void> {
  const deadline = performance.now() + deathTimeoutMs;
  for (let pauseMs = 2; performance.now() < deadline; pauseMs = Math.min(pauseMs * 2, 250)) {
    const running = await daemon.call('listCommands', { vm }, { signal });
    if (!running.some((command) => command.pid === pid)) return;
    await sleep(pauseMs, undefined, { signal });
  }
}

function noSuchProcess(): ApiError {
  return new ApiError(404, 'There is no such process. commands.list shows those that run.');
}

function sizeOf({ size }: Terminal): { cols: number; rows: number } {
  return { cols: size?.cols || 80, rows: size?.rows || 24 };
}

function toReport(event: Event, isTerminal: boolean): Report {
  if ('pid' in event) return { event: { kind: { case: 'start', value: { pid: event.pid } } } };
  if ('exit' in event) return { event: { kind: { case: 'end', value: toEnd(event.exit) } } };
  const [name, text] =
    'stderr' in event
      ? (['stderr', event.stderr] as const)
      : ([isTerminal ? 'pty' : 'stdout', event.stdout] as const);
  return {
    event: { kind: { case: 'data', value: { stream: { case: name, value: Buffer.from(text, 'base64') } } } },
  };
}

function toEnd(exit: Extract<Event, { exit: unknown }>['exit']): MessageInitShape<typeof Report_EndedSchema> {
  const { exitCode, signal, outOfMemory } = exit;
  const status = signal ? `signal: ${signalWords[signal] ?? signal}` : `exit status ${exitCode}`;
  const error = exitCode === 0 ? undefined : status + (outOfMemory ? ' (out of memory)' : '');
  return { exitCode: signal ? -1 : exitCode, exited: !signal, status, error };
}
