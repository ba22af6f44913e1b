import { abortable, optional } from '../base/waiting.js';
import type { ArgsOf } from '../daemon/client.js';
import type { CommandExit, PtySize } from '../sandbox/index.js';
import type { Context } from './context.js';
import { converse } from './daemon.js';

export type StreamName = 'stdout' | 'stderr';
export type Launch = Omit<ArgsOf<'startCommand'>, 'vm' | 'stdin' | 'killOnDisconnect'>;

export interface Streams {
  input?: AsyncIterable<Uint8Array>;
  /** The next output waits for it. */
  onOutput(bytes: Buffer, stream: StreamName): unknown;
  /** Is given the function that reports a terminal's new size. */
  onStart?(resize: (size: PtySize) => void): void;
}

/** A terminal has no end but Ctrl-D, and the first of them only ends an unfinished line. */
const endOfTyping = Buffer.from('\x04\x04');

/** Runs a command in a sandbox. It is killed if this process ends first, in whatever way. */
export function runInGuest(
  context: Context,
  vm: string,
  launch: Launch,
  { input, onOutput, onStart }: Streams,
): Promise<CommandExit> {
  let inputFailure: unknown;
  async function* typed(): AsyncGenerator<Uint8Array, void> {
    try {
      yield* input ?? [];
    } catch (error) {
      inputFailure = error;
      throw error;
    }
    if (launch.terminal) yield endOfTyping;
  }
  return converse(context, async (client, options) => {
    const stop = new AbortController();
    let exit: CommandExit | undefined;
    const args = { ...launch, vm, stdin: true, killOnDisconnect: true };
    try {
      for await (const event of await client.events('startCommand', args, {
        ...options,
        signal: stop.signal,
      })) {
        if ('pid' in event) {
          const command = { vm, pid: event.pid };
          // A command need not read its input, and a failure of its sandbox reaches this loop too.
          client
            .call('sendInput', { ...command, close: !launch.terminal }, { input: typed() })
            .catch(() => inputFailure && stop.abort());
          onStart?.((size) => void optional(client.call('resizeTerminal', { ...command, ...size })));
        } else if ('exit' in event) exit = event.exit;
        else {
          const [stream, text] = Object.entries(event)[0] as [StreamName, string];
          await abortable((async () => onOutput(Buffer.from(text, 'base64'), stream))(), context.signal);
        }
      }
    } catch (error) {
      throw inputFailure ?? error;
    }
    return exit as CommandExit;
  });
}
