import { unless } from '../../base/errors.js';
import type { ArgsOf, ResultOf } from '../../daemon/client.js';
import type { Context } from '../context.js';
import { call } from '../daemon.js';

export type GuestPath = Omit<ArgsOf<'fileInfo'>, 'user'>;
export type GuestEntry = ResultOf<'fileInfo'>;

export function entryAt(context: Context, path: GuestPath): Promise<GuestEntry | undefined> {
  return call(context, 'fileInfo', path).catch(unless('FILE_NOT_FOUND'));
}
