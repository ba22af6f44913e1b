import { checkBoolean } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { optional } from '../base/waiting.js';
import type { AgentClient } from './agent/client.js';
import { CommandReader, exitOf, type Opening } from './agent/command-reader.js';
import {
  attaching,
  type CommandLine,
  commandFields,
  endStdin,
  type FollowOptions,
  type KillOptions,
  killCommand,
  type LaunchOptions,
  starting,
  toInput,
  writeStdin,
} from './agent/command-requests.js';
import type { Reply } from './agent/protocol.js';
import { checkByteLimit, checkCallback, checkRequestOptions, type RequestOptions } from './agent/settings.js';
import { TextSink } from './agent/sinks.js';
import { downloadList } from './agent/transfers.js';
import { CommandHandle, type CommandResult } from './command-handle.js';
import { CommandProcess } from './command-process.js';

export interface OutputOptions {
  /** Gets whole characters. If it returns a promise, the next output waits for that. */
  onStdout?: (data: string) => unknown;
  onStderr?: (data: string) => unknown;
  /**
   * How much of each stream is collected. Beyond it, the end is kept and `truncated` is set. A foreground
   * command with no callback for that stream is instead killed, with RESOURCE_LIMIT. Default: 16 MiB.
   */
  maxOutputBytes?: number;
}

export interface CommandStartOptions extends LaunchOptions, OutputOptions {
  /** Resolves to a handle as soon as the command has started. */
  background?: boolean;
  /** True keeps stdin open for `sendStdin`. Text or bytes are the whole input. Default: no input. */
  stdin?: boolean | string | Uint8Array;
}

export interface SpawnOptions extends LaunchOptions {
  /** False gives it no input. Default: true. */
  stdin?: boolean;
}

export interface CommandConnectOptions extends FollowOptions, OutputOptions {}

export interface CommandListOptions extends RequestOptions {
  /** Also lists finished commands that `connect` can still get the result of. */
  includeFinished?: boolean;
}

export interface ProcessInfo {
  pid: number;
  cmd: string;
  args: string[];
  /** Those that were given to this command. */
  envs: Record<string, string>;
  cwd: string;
  pty: boolean;
  /** Set once it has finished. */
  exitCode?: number;
}

const foregroundTimeoutMs = 60_000;
const outputOptions = ['onStdout', 'onStderr', 'maxOutputBytes'] as const;

/** Runs commands in a sandbox. They carry on across a fork, in the parent and in each child. */
export class Commands {
  readonly #client: AgentClient;

  constructor(client: AgentClient) {
    this.#client = client;
  }

  /**
   * Runs a string with bash, or sh if the image has no bash, or runs an array without any shell.
   * The signal and `timeoutMs` kill all that the command started, in the background too.
   * @throws CommandExitError unless a foreground command exits with 0
   */
  run(cmd: CommandLine, options?: CommandStartOptions & { background?: false }): Promise<CommandResult>;
  run(cmd: CommandLine, options: CommandStartOptions & { background: true }): Promise<CommandHandle>;
  run(cmd: CommandLine, options?: CommandStartOptions): Promise<CommandResult | CommandHandle>;
  async run(cmd: CommandLine, options: CommandStartOptions = {}): Promise<CommandResult | CommandHandle> {
    const opening = starting(options, [...outputOptions, 'background', 'stdin'], commandFields(cmd));
    const { background = false, stdin = false } = options;
    checkBoolean('background', background);
    const input = typeof stdin === 'boolean' ? undefined : toInput('stdin', stdin);
    opening.fields = { ...opening.fields, stdin: stdin !== false };
    if (!background) opening.timeoutMs = options.timeoutMs ?? foregroundTimeoutMs;

    const handle = await this.#follow(opening, options, !background);
    if (input) {
      // A command need not read its input, and any other failure reaches wait() too.
      optional(handle.sendStdin(input, { requestTimeoutMs: 0 }));
      optional(handle.closeStdin({ requestTimeoutMs: 0 }));
    }
    return background ? handle : handle.wait();
  }

  /** @internal Starts a command in the background that never waits for a reader of its output. */
  startService(cmd: CommandLine, options: OutputOptions): Promise<CommandHandle> {
    return this.#follow(starting({}, [], { ...commandFields(cmd), service: true }), options, false);
  }

  /** Starts a command with byte streams for stdin, stdout and stderr. */
  async spawn(cmd: CommandLine, options: SpawnOptions = {}): Promise<CommandProcess> {
    return new CommandProcess(await this.startReader(cmd, options));
  }

  /** @internal As `spawn`, for a caller with sinks of its own. */
  startReader(cmd: CommandLine, options: SpawnOptions): Promise<CommandReader> {
    const opening = starting(options, ['stdin'], commandFields(cmd));
    opening.fields = { stdin: checkBoolean('stdin', options.stdin ?? true), ...opening.fields };
    return CommandReader.open(this.#client.session, opening);
  }

  /**
   * Follows a command from the first byte that no earlier reader was given. In a fork's child, that is where
   * the parent's reader was at the capture. The signal and `timeoutMs` only disconnect.
   * @throws NOT_FOUND if there is no such command, or it finished more than `retentionMs` ago
   */
  async connect(pid: number, options: CommandConnectOptions = {}): Promise<CommandHandle> {
    return this.#follow(attaching(pid, options, outputOptions), options, false);
  }

  /** Like `connect`, but with the byte streams of `spawn`. */
  async attach(pid: number, options: FollowOptions = {}): Promise<CommandProcess> {
    return new CommandProcess(await this.attachReader(pid, options));
  }

  /** @internal As `attach`, for a caller with sinks of its own. */
  attachReader(pid: number, options: FollowOptions): Promise<CommandReader> {
    return CommandReader.open(this.#client.session, attaching(pid, options, []));
  }

  /** The running commands and terminals, inherited ones included, oldest first. */
  async list(options: CommandListOptions = {}): Promise<ProcessInfo[]> {
    const request = checkRequestOptions(options, ['includeFinished']);
    const finished = checkBoolean('includeFinished', options.includeFinished ?? false);
    return downloadList(this.#client.session, 'listCommands', { finished }, request, toProcessInfo);
  }

  /** Kills a command and all that it started. Resolves to false if no such command runs. */
  kill(pid: number, options: KillOptions = {}): Promise<boolean> {
    return killCommand(this.#client.session, pid, options);
  }

  /** Resolves once the command's pipe has taken all of `data`. It must have been started with `stdin: true`. */
  sendStdin(pid: number, data: string | Uint8Array, options: RequestOptions = {}): Promise<void> {
    return writeStdin(this.#client.session, pid, data, options);
  }

  /** Ends a command's input, after all that was sent. */
  closeStdin(pid: number, options: RequestOptions = {}): Promise<void> {
    return endStdin(this.#client.session, pid, options);
  }

  async #follow(opening: Opening, options: OutputOptions, isForeground: boolean): Promise<CommandHandle> {
    const { session, limits } = this.#client;
    const maxBytes = checkByteLimit('maxOutputBytes', options.maxOutputBytes ?? limits.maxOutputBytes);
    const sinkFor = (name: 'onStdout' | 'onStderr'): TextSink => {
      const listener = checkCallback(name, options[name]);
      const refuse = (): never => {
        const message = `The command wrote more than ${maxBytes} bytes, and was killed. Raise maxOutputBytes, or stream the output with ${name}.`;
        throw new VmforkError('RESOURCE_LIMIT', message, { maxBytes });
      };
      return new TextSink(maxBytes, listener, isForeground && !listener ? refuse : undefined);
    };
    const [stdout, stderr] = [sinkFor('onStdout'), sinkFor('onStderr')];
    return new CommandHandle(await CommandReader.open(session, opening), stdout, stderr);
  }
}

function toProcessInfo(line: Reply): ProcessInfo {
  const [cmd = '', ...args] = line.texts('argv');
  return {
    pid: line.integer('pid', 1, 2 ** 31 - 1),
    cmd,
    args,
    envs: line.variables('envs'),
    cwd: line.text('cwd'),
    pty: line.flag('pty'),
    ...(line.has('exitCode') && { exitCode: exitOf(line).exitCode }),
  };
}
