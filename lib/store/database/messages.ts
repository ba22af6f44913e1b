import { VmforkError, type VmforkErrorCode } from '../../base/errors.js';

export interface Request {
  id: number;
  operation: string;
  args: unknown[];
}

export interface Reply {
  id: number;
  result?: unknown;
  failure?: Failure;
}

/** An error, flattened: crossing threads would strip its class and its fields. */
export interface Failure {
  name: string;
  message: string;
  facts: Record<string, unknown>;
}

export function toFailure(error: Error): Failure {
  const { name: _name, ...facts } = { ...error };
  return { name: error.name, message: error.message, facts };
}

export function fromFailure({ name, message, facts }: Failure): Error {
  if (name === 'RangeError') return new RangeError(message);
  if (name === 'TypeError') return new TypeError(message);
  return new VmforkError(facts.code as VmforkErrorCode, message, facts);
}
