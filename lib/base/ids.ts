import { randomUUID } from 'node:crypto';

/** A prefix and 64 random bits, such as `vm-3fa85f6457174562`. */
export function newId(prefix: string): string {
  // randomUUID draws on a cached pool, which makes it the quickest source here.
  const uuid = randomUUID();
  return `${prefix}-${uuid.slice(0, 8)}${uuid.slice(-8)}`;
}

/** Whether `newId(prefix)` could have given this. */
export function isId(prefix: string, text: string): boolean {
  return text.startsWith(prefix) && /^-[0-9a-f]{16}$/.test(text.slice(prefix.length));
}
