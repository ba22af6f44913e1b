import { createContextKey, type HandlerContext } from '@connectrpc/connect';
import { ApiError } from '../context.js';
import type { Notes } from '../sandboxes.js';

/** A sandbox that the client may use, and the user that it acts as. */
export interface Guest {
  id: string;
  notes: Notes;
  /** Without one, the image's USER applies. */
  user: string | undefined;
}

export const guestKey = createContextKey<Guest | undefined>(undefined);

export function guestOf({ values }: HandlerContext): Guest {
  return values.get(guestKey) as Guest;
}

/** RPCs name the user as in Basic authentication. */
export function userIn(authorization: string | undefined): string | undefined {
  if (!authorization || !/^Basic /i.test(authorization)) return undefined;
  return Buffer.from(authorization.slice(6), 'base64').toString().split(':', 1)[0] || undefined;
}

/** As in E2B, a relative path starts in the user's home. With no user, it starts where commands do. */
export function resolvePath({ user, notes }: Guest, path: string): string {
  if (path === '') return notes.cwd ?? (user ? '~' : '.');
  return !user || /^(\/|~$|~\/)/.test(path) ? path : `~/${path}`;
}

/** As in E2B, a call has root's rights, and the user owns what it makes. */
export function fileArgs(guest: Guest, path: string): { vm: string; path: string; owner?: string } {
  return { vm: guest.id, path: resolvePath(guest, path), owner: guest.user };
}

/** For calls that change something, where an empty path would stand for a whole directory. */
export function required(path: string | undefined): string {
  if (path) return path;
  throw new ApiError(400, 'The path is missing. Name a file.');
}
