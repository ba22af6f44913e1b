import { constants } from 'node:os';
import { checkChoice, checkInteger, checkText, wrongType } from '../../base/arguments.js';
import type { Opening } from './command-reader.js';
import type { Session } from './session.js';
import {
  checkArgument,
  checkDuration,
  checkEnvs,
  checkRequestOptions,
  optionalText,
  type RequestOptions,
} from './settings.js';
import { sendInput } from './transfers.js';

/** A string is a script for the shell. An array is a program and its arguments, and no shell sees it. */
export type CommandLine = string | readonly string[];

export interface FollowOptions extends RequestOptions {
  /**
   * When to stop waiting, or 0 for never. A command that this call started is then killed.
   * Default: 60 000 for a command in the foreground, and otherwise 0.
   */
  timeoutMs?: number;
}

export interface LaunchOptions extends FollowOptions {
  /** Default: the image's WORKDIR, or else `/`. A relative path starts there. */
  cwd?: string;
  /** A name or number, optionally with `:group`. Default: the image's USER. */
  user?: string;
  /** Added to the sandbox's and the image's variables. */
  envs?: Record<string, string>;
}

export interface KillOptions extends RequestOptions {
  /** Default: `SIGKILL`. */
  killSignal?: NodeJS.Signals;
}

export function checkPid(pid: number): number {
  return checkInteger('pid', pid, 1, 2 ** 31 - 1);
}

export function commandFields(cmd: CommandLine): object {
  if (typeof cmd === 'string') return { script: checkArgument('cmd', cmd) };
  if (!Array.isArray(cmd)) throw wrongType('cmd', 'a string or an array of strings', cmd);
  checkText('cmd[0]', cmd[0]);
  return { argv: Array.from(cmd, (argument, index) => checkArgument(`cmd[${index}]`, argument)) };
}

/** Checks the options of a new command. `others` names those that the caller handles. */
export function starting<Options extends LaunchOptions>(
  options: Options,
  others: readonly (keyof Options & string)[],
  fields: object = {},
): Opening {
  const common = following(options, ['cwd', 'user', 'envs', ...others]);
  const cwd = optionalText('cwd', options.cwd);
  const user = optionalText('user', options.user);
  return { op: 'start', fields: { cwd, user, envs: checkEnvs(options.envs), ...fields }, ...common };
}

export function attaching<Options extends FollowOptions>(
  pid: number,
  options: Options,
  others: readonly (keyof Options & string)[],
): Opening {
  return { ...following(options, others), op: 'attach', fields: { pid: checkPid(pid) } };
}

function following<Options extends FollowOptions>(
  options: Options,
  others: readonly (keyof Options & string)[],
): RequestOptions & { timeoutMs: number } {
  const request = checkRequestOptions(options, [...others, 'timeoutMs']);
  return { timeoutMs: checkDuration('timeoutMs', options.timeoutMs ?? 0), ...request };
}

export async function killCommand(session: Session, pid: number, options: KillOptions): Promise<boolean> {
  const request = checkRequestOptions(options, ['killSignal']);
  const names = Object.keys(constants.signals) as NodeJS.Signals[];
  const signal = constants.signals[checkChoice('killSignal', options.killSignal ?? 'SIGKILL', names)];
  return (await session.request('signal', { pid: checkPid(pid), signal }, request)).flag('found');
}

export function toInput(name: string, data: string | Uint8Array): Uint8Array {
  if (typeof data === 'string') return Buffer.from(data);
  if (data instanceof Uint8Array) return data;
  throw wrongType(name, 'a string or a Uint8Array', data);
}

export async function writeStdin(
  session: Session,
  pid: number,
  data: string | Uint8Array,
  options: RequestOptions,
): Promise<void> {
  await sendInput(session, checkPid(pid), toInput('data', data), checkRequestOptions(options));
}

export async function endStdin(session: Session, pid: number, options: RequestOptions): Promise<void> {
  await sendInput(session, checkPid(pid), 'close', checkRequestOptions(options));
}
