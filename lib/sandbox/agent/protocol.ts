// The agent's use of frames. docs/agent-protocol.md describes it.
import { posix } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import { type Frame, type FrameLimits, noBytes } from './frames.js';

export const maxBodyBytes: number = 256 * 1024;
const maxRequestHeaderBytes = 1024 * 1024;

export const replyLimits: FrameLimits = {
  maxHeaderBytes: 128 * 1024,
  maxBodyBytes,
  refuse: protocolError,
};

export function protocolError(problem: string): VmforkError {
  const message = `The guest broke the agent protocol: ${problem}. Do not trust this sandbox further; close it.`;
  return new VmforkError('GUEST_PROTOCOL', message);
}

/** A JSON object from the guest. Each accessor checks its field, and throws GUEST_PROTOCOL. */
export class Reply {
  readonly #fields: Record<string, unknown>;
  readonly body: Buffer;

  constructor({ header, body = noBytes }: Partial<Frame> & { header: Buffer }) {
    let fields: unknown;
    try {
      fields = JSON.parse(header.toString());
    } catch {
      throw protocolError('a reply is not JSON');
    }
    if (!isRecord(fields)) throw protocolError('a reply is not a JSON object');
    this.#fields = fields;
    this.body = body;
  }

  has(name: string): boolean {
    return Object.hasOwn(this.#fields, name);
  }

  /** False if it is absent. */
  flag(name: string): boolean {
    return this.#field(name, (value) => value === undefined || typeof value === 'boolean') === true;
  }

  integer(name: string, min = 0, max: number = Number.MAX_SAFE_INTEGER): number {
    const isValid = (value: unknown): boolean =>
      typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max;
    return this.#field(name, isValid) as number;
  }

  text(name: string): string {
    return this.#field(name, isText) as string;
  }

  /** Callers join these to paths of the host's, so none may climb out of a directory. */
  path(name: string, kind: 'absolute' | 'relative' = 'absolute'): string {
    const path = this.text(name);
    const whole = kind === 'relative' ? `/${path}` : path;
    if (whole.startsWith('/') && !whole.includes('\0') && posix.normalize(whole) === whole) return path;
    throw protocolError(`it sent a path that is not plain and ${kind}`);
  }

  texts(name: string): string[] {
    return this.#field(name, (value) => Array.isArray(value) && value.every(isText)) as string[];
  }

  variables(name: string): Record<string, string> {
    const isValid = (value: unknown): boolean => isRecord(value) && Object.values(value).every(isText);
    return this.#field(name, isValid) as Record<string, string>;
  }

  #field(name: string, isValid: (value: unknown) => boolean): unknown {
    const value = this.#fields[name];
    if (!isValid(value)) throw protocolError(`the field ${name} of a reply is missing or malformed`);
    return value;
  }
}

function isText(value: unknown): value is string {
  return typeof value === 'string';
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Leaves half of a header for what the session adds to it. */
export function checkRequestSize(fields: object): void {
  const bytes = Buffer.byteLength(JSON.stringify(fields));
  const limit = maxRequestHeaderBytes / 2;
  if (bytes <= limit) return;
  throw new RangeError(
    `The arguments and variables take ${bytes} bytes, but at most ${limit} fit. Pass them in a file or on stdin.`,
  );
}

/** Cuts bytes into bodies. No bytes give one empty body. */
export function* bodiesOf(bytes: Uint8Array): Generator<Uint8Array> {
  let start = 0;
  do {
    yield bytes.subarray(start, start + maxBodyBytes);
    start += maxBodyBytes;
  } while (start < bytes.length);
}
