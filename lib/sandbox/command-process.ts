import { type Readable, Writable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { checkOptions } from '../base/arguments.js';
import { abortable, optional, type WaitOptions } from '../base/waiting.js';
import type { CommandExit, CommandReader } from './agent/command-reader.js';
import { StreamSink } from './agent/sinks.js';
import { AttachedCommand } from './command-handle.js';

/**
 * A command whose input and output are byte streams, with back-pressure both ways. Nothing is collected.
 * As with a child process, it stalls unless both `stdout` and `stderr` are read or destroyed.
 */
export class CommandProcess extends AttachedCommand {
  /** It fails if the command closes its end, and is destroyed when the command ends. */
  readonly stdin: Writable;
  readonly stdout: Readable;
  readonly stderr: Readable;
  readonly #exit: Promise<CommandExit>;

  /** @internal */
  constructor(reader: CommandReader) {
    super(reader);
    const [stdout, stderr] = [new StreamSink(), new StreamSink()];
    this.stdout = stdout.stream;
    this.stderr = stderr.stream;
    this.stdin = this.#openStdin();
    // A command need not read its input, so that failure is only for those who listen.
    optional(finished(this.stdin));
    this.#exit = reader.follow(stdout, stderr);
    this.#exit
      .catch((error: Error) => {
        // After a time-out that the guest has confirmed, both streams are whole, and their reader is to get them.
        if (reader.exit) return;
        this.stdout.destroy(error);
        this.stderr.destroy(error);
      })
      .then(() => this.#retireStdin());
  }

  /** Resolves with any exit code, once the last output is in the streams. The signal stops only the wait. */
  async wait(options: WaitOptions = {}): Promise<CommandExit> {
    return abortable(this.#exit, checkOptions('options', options, ['signal']).signal);
  }

  #openStdin(): Writable {
    const closing = new AbortController();
    const patient = { requestTimeoutMs: 0, signal: closing.signal };
    return new Writable({
      writev: (chunks, callback) => {
        const bytes = Buffer.concat(chunks.map(({ chunk }) => chunk));
        this.sendStdin(bytes, patient).then(() => callback(), callback);
      },
      final: (callback) => void this.closeStdin(patient).then(() => callback(), callback),
      destroy: (error, callback) => {
        closing.abort('destroyed');
        callback(error);
      },
    });
  }

  /** The reply to an `end()` can arrive after the exit that it caused, and is no premature close. */
  #retireStdin(): void {
    if (!this.stdin.writableEnded) this.stdin.destroy();
  }
}
