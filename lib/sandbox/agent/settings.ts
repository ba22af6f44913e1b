import { constants } from 'node:buffer';
import { checkInteger, checkOptions, checkText, outOfRange, wrongType } from '../../base/arguments.js';
import type { WaitOptions } from '../../base/waiting.js';

export interface AgentLimits {
  /** How long a request, or a guest that has gone silent, is waited for. Default: 60 000. */
  requestTimeoutMs: number;
  /** How much of a command's stdout, and of its stderr, is collected. Default: 16 MiB. */
  maxOutputBytes: number;
  /** The largest file that is read whole. Default: 256 MiB. */
  maxReadBytes: number;
  /** How long a command without a reader waits on full output before it loses the oldest. Default: 10 000. */
  unreadGraceMs: number;
  /** How long a finished command without a reader keeps its output and status. Default: 300 000. */
  retentionMs: number;
}

export interface RequestOptions extends WaitOptions {
  /** The limit for each exchange with the guest. With 0, it lasts while the guest shows signs of life. */
  requestTimeoutMs?: number;
}

/** For each command that was being read, how far. It is plain JSON, to be stored with a snapshot. */
export type StreamPositions = readonly (readonly [command: number, stdout: number, stderr: number])[];

export const defaultLimits: Readonly<AgentLimits> = {
  requestTimeoutMs: 60_000,
  maxOutputBytes: 16 * 2 ** 20,
  maxReadBytes: 256 * 2 ** 20,
  unreadGraceMs: 10_000,
  retentionMs: 300_000,
};

export function checkLimits(options: Partial<AgentLimits>): AgentLimits {
  const limit = (name: keyof AgentLimits): number => options[name] ?? defaultLimits[name];
  return {
    requestTimeoutMs: checkDuration('requestTimeoutMs', limit('requestTimeoutMs'), 1),
    maxOutputBytes: checkByteLimit('maxOutputBytes', limit('maxOutputBytes')),
    maxReadBytes: checkByteLimit('maxReadBytes', limit('maxReadBytes')),
    unreadGraceMs: checkDuration('unreadGraceMs', limit('unreadGraceMs')),
    retentionMs: checkDuration('retentionMs', limit('retentionMs')),
  };
}

export function checkDuration(name: string, value: unknown, min = 0): number {
  return checkInteger(name, value, min, 2 ** 31 - 1);
}

/** What is collected must fit in a string. */
export function checkByteLimit(name: string, value: unknown): number {
  return checkInteger(name, value, 0, constants.MAX_STRING_LENGTH);
}

/** Checks the keys of options that extend RequestOptions, and returns that part of them. */
export function checkRequestOptions<Options extends RequestOptions>(
  options: Options,
  others: readonly (keyof Options & string)[] = [],
): RequestOptions {
  const { signal, requestTimeoutMs } = checkOptions('options', options, [
    ...others,
    'requestTimeoutMs',
    'signal',
  ]);
  if (requestTimeoutMs !== undefined) checkDuration('requestTimeoutMs', requestTimeoutMs);
  return { signal, requestTimeoutMs };
}

export function checkPositions(positions: StreamPositions): StreamPositions {
  const isOffset = (value: number): boolean => Number.isSafeInteger(value) && value >= 0;
  const isEntry = (entry: unknown): boolean =>
    Array.isArray(entry) && entry.length === 3 && entry.every(isOffset);
  if (Array.isArray(positions) && positions.every(isEntry)) return positions;
  throw wrongType('positions', 'what interrupt() returned', positions);
}

export function optionalText(name: string, value: unknown): string | undefined {
  return value === undefined ? undefined : checkText(name, value);
}

/** Unlike checkText, it allows the empty string. */
export function checkArgument(name: string, value: unknown): string {
  if (typeof value === 'string' && !value.includes('\0')) return value;
  throw wrongType(name, 'a string without NUL characters', value);
}

export function checkEnvs(envs: Readonly<Record<string, string>> = {}): Record<string, string> {
  if (typeof envs !== 'object' || envs === null || Symbol.iterator in envs) {
    throw wrongType('envs', 'an object of strings', envs);
  }
  for (const [name, value] of Object.entries(envs)) {
    if (!/^[^=\0]+$/.test(name)) throw outOfRange('A name in envs', 'non-empty, without "=" or NUL', name);
    checkArgument(`envs.${name}`, value);
  }
  return { ...envs };
}

export function checkCallback<Callback>(name: string, callback: Callback): Callback {
  if (callback === undefined || typeof callback === 'function') return callback;
  throw wrongType(name, 'a function', callback);
}
