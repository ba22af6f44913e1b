import { statSync } from 'node:fs';

/** Which file a path leads to, if any. It is synchronous: a trip to the thread pool would take longer. */
export function identityOf(path: string): string | undefined {
  const status = statSync(path, { bigint: true, throwIfNoEntry: false });
  return status && `${status.dev}:${status.ino}`;
}
