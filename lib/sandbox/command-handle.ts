import { checkOptions } from '../base/arguments.js';
import { closedError, hasCode, VmforkError } from '../base/errors.js';
import { abortable, optional, type WaitOptions } from '../base/waiting.js';
import type { CommandExit, CommandReader, Sink } from './agent/command-reader.js';
import { endStdin, type KillOptions, killCommand, writeStdin } from './agent/command-requests.js';
import { printable } from './agent/guest-error.js';
import type { RequestOptions } from './agent/settings.js';
import type { TextSink } from './agent/sinks.js';

export interface CommandResult extends CommandExit {
  /** How the command failed, if it did. */
  error?: string;
  stdout: string;
  stderr: string;
  /** Set if `stdout` or `stderr` holds only the last `maxOutputBytes`. */
  truncated?: true;
}

const quotedCharacters = 500;
/** The failures that carry the output so far. */
const interruptions = ['TIMEOUT', 'RESOURCE_LIMIT', 'ABORTED', 'INVALID_STATE'];

/** A command ran and did not exit with 0. Nothing is wrong with the sandbox. */
export class CommandExitError extends VmforkError implements CommandResult {
  override readonly name: string = 'CommandExitError';
  declare readonly exitCode: number;
  declare readonly signal?: string;
  declare readonly oomKills?: number;
  declare readonly outOfMemory?: true;
  declare readonly error?: string;
  declare readonly stdout: string;
  declare readonly stderr: string;
  declare readonly truncated?: true;
  readonly #result: CommandResult;

  /** `subject` is what the message calls the command. */
  constructor(result: CommandResult, subject = 'The command') {
    const remedy = result.oomKills ? ' The guest ran out of memory. Give it more memoryMiB.' : '';
    const summary = `${subject} failed with ${result.error ?? `exit status ${result.exitCode}`}.${remedy}`;
    const complaint = printable(result.stderr.slice(-quotedCharacters)).trim();
    super('COMMAND_FAILED', complaint ? `${summary}\n${complaint}` : summary, { ...result });
    this.#result = result;
  }

  /** @internal The same failure, of a command that has another name. */
  about(subject: string): CommandExitError {
    return new CommandExitError(this.#result, subject);
  }
}

/** What every way of following a command offers. */
export abstract class AttachedCommand implements AsyncDisposable {
  readonly pid: number;
  /** How much output was lost before this connection, because nobody read it for `unreadGraceMs`. */
  readonly skippedBytes: number;
  readonly #reader: CommandReader;

  /** @internal */
  constructor(reader: CommandReader) {
    this.pid = reader.pid;
    this.skippedBytes = reader.skippedBytes;
    this.#reader = reader;
  }

  /** Kills the command and all that it started. Resolves to false if it had ended already. */
  kill(options: KillOptions = {}): Promise<boolean> {
    return killCommand(this.#reader.session, this.pid, options);
  }

  /** Resolves once the command's pipe has taken all of `data`. It must have been started with `stdin: true`. */
  sendStdin(data: string | Uint8Array, options: RequestOptions = {}): Promise<void> {
    return writeStdin(this.#reader.session, this.pid, data, options);
  }

  /** Ends the command's input, after all that was sent. */
  closeStdin(options: RequestOptions = {}): Promise<void> {
    return endStdin(this.#reader.session, this.pid, options);
  }

  /** Stops reading, and leaves the command running. `connect` continues from the next byte. */
  async disconnect(): Promise<void> {
    const message = `This handle was disconnected from command ${this.pid}. Use connect(${this.pid}) for a new one.`;
    void this.#reader.stop(new VmforkError('CLOSED', message), false);
  }

  /** Disconnects, and kills the command if this handle started it and was still connected. */
  async close(): Promise<void> {
    await this.#reader.stop(closedError('command handle'), this.#reader.isOwner);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** A command in the background, or a terminal. It keeps the process alive until it ends or is disconnected. */
export class CommandHandle extends AttachedCommand {
  readonly #stdout: TextSink;
  readonly #stderr: TextSink;
  readonly #result: Promise<CommandResult>;
  readonly #reader: CommandReader;
  #failure: Error | undefined;

  /** @internal */
  constructor(reader: CommandReader, stdout: TextSink, stderr: TextSink, terminal?: Sink) {
    super(reader);
    this.#stdout = stdout;
    this.#stderr = stderr;
    this.#reader = reader;
    const following = reader.follow(terminal ?? stdout, stderr);
    this.#result = optional(
      following.then(
        (exit) => this.#conclude(exit),
        (error) => this.#fail(error),
      ),
    );
  }

  /** The output so far. A terminal's goes only to `onData`. */
  get stdout(): string {
    return this.#stdout.text;
  }

  get stderr(): string {
    return this.#stderr.text;
  }

  /** Whether `stdout` or `stderr` holds only the last `maxOutputBytes`. */
  get truncated(): boolean {
    return this.#stdout.truncated || this.#stderr.truncated;
  }

  /** Undefined while the command runs. */
  get exitCode(): number | undefined {
    return this.#reader.exit?.exitCode;
  }

  /** How the command failed, or why this handle no longer follows it. */
  get error(): string | undefined {
    const { exit } = this.#reader;
    if (this.#failure || !exit?.exitCode) return this.#failure?.message;
    const ending = exit.signal ? `signal ${exit.signal}` : `exit status ${exit.exitCode}`;
    return exit.outOfMemory ? `${ending} (out of memory)` : ending;
  }

  /**
   * Waits for the command's end. The signal stops only the wait.
   * @throws CommandExitError unless it exits with 0
   */
  async wait(options: WaitOptions = {}): Promise<CommandResult> {
    return abortable(this.#result, checkOptions('options', options, ['signal']).signal);
  }

  /** Several commands can end with one error, so each gets a copy for its own output. */
  #fail(error: Error): never {
    this.#failure = error;
    if (!(error instanceof VmforkError) || !hasCode(error, ...interruptions)) throw error;
    const { stdout, stderr, truncated } = this;
    const facts = { ...error, cause: error.cause, stdout, stderr, ...(truncated && { truncated }) };
    throw new VmforkError(error.code, error.message, facts);
  }

  #conclude(exit: CommandExit): CommandResult {
    const { error, stdout, stderr, truncated } = this;
    const result = { ...exit, stdout, stderr, ...(error && { error }), ...(truncated && { truncated }) };
    if (exit.exitCode !== 0) throw new CommandExitError(result);
    return result;
  }
}
