import type { FlatError } from '../../../base/errors.js';

export interface Request {
  id: number;
  dir: string;
  operation: string;
  args: unknown[];
}

export type Reply = { id: number } & (
  | { result: unknown }
  | {
      failure: FlatError;
      /** Nothing was done, because another connection had the lock. */
      isLocked: boolean;
    }
);

/** A reply, or a failure that is for the diagnostics of the calling thread. */
export type Notice = Reply | { during: string; error: FlatError };

export const lockTimeoutMs = 60_000;
