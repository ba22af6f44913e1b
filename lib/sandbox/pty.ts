import { checkInteger, checkOptions, wrongType } from '../base/arguments.js';
import type { AgentClient } from './agent/client.js';
import { CommandReader, type Opening } from './agent/command-reader.js';
import {
  attaching,
  type CommandLine,
  checkPid,
  commandFields,
  type FollowOptions,
  type KillOptions,
  killCommand,
  type LaunchOptions,
  starting,
  writeStdin,
} from './agent/command-requests.js';
import { checkEnvs, checkRequestOptions, type RequestOptions } from './agent/settings.js';
import { ByteSink, TextSink } from './agent/sinks.js';
import { CommandHandle } from './command-handle.js';

export interface PtySize {
  cols: number;
  rows: number;
}

export interface PtyConnectOptions extends FollowOptions {
  /** Gets the terminal's raw output. If it returns a promise, the next output waits for that. */
  onData: (data: Uint8Array) => unknown;
}

export interface PtyCreateOptions extends PtySize, PtyConnectOptions, LaunchOptions {
  /** Default: an interactive shell. */
  cmd?: CommandLine;
}

/** Pseudo-terminals in a sandbox. They are commands too, and carry on across a fork in the same way. */
export class Pty {
  readonly #client: AgentClient;

  constructor(client: AgentClient) {
    this.#client = client;
  }

  /** Starts a shell on a new terminal. */
  async create(options: PtyCreateOptions): Promise<CommandHandle> {
    const opening = starting(options, ['cols', 'rows', 'onData', 'cmd']);
    opening.fields = {
      ...opening.fields,
      ...checkSize(options),
      ...(options.cmd !== undefined && commandFields(options.cmd)),
      envs: { TERM: 'xterm-256color', ...checkEnvs(options.envs) },
    };
    return this.#follow(opening, options);
  }

  /** Follows a terminal from the first byte that no earlier reader was given. */
  async connect(pid: number, options: PtyConnectOptions): Promise<CommandHandle> {
    return this.#follow(attaching(pid, options, ['onData']), options);
  }

  /** Types into a terminal. */
  sendInput(pid: number, data: Uint8Array | string, options: RequestOptions = {}): Promise<void> {
    return writeStdin(this.#client.session, pid, data, options);
  }

  async resize(pid: number, size: PtySize, options: RequestOptions = {}): Promise<void> {
    const fields = { pid: checkPid(pid), ...checkSize(checkOptions('size', size, ['cols', 'rows'])) };
    await this.#client.session.request('resize', fields, checkRequestOptions(options));
  }

  /** Resolves to false if no such terminal runs. */
  kill(pid: number, options: KillOptions = {}): Promise<boolean> {
    return killCommand(this.#client.session, pid, options);
  }

  async #follow(opening: Opening, { onData }: PtyConnectOptions): Promise<CommandHandle> {
    if (typeof onData !== 'function') throw wrongType('onData', 'a function', onData);
    const reader = await CommandReader.open(this.#client.session, opening);
    return new CommandHandle(reader, new TextSink(0), new TextSink(0), new ByteSink(onData));
  }
}

function checkSize({ cols, rows }: PtySize): PtySize {
  return { cols: checkInteger('cols', cols, 1, 65_535), rows: checkInteger('rows', rows, 1, 65_535) };
}
