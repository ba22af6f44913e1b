// Directories, descriptions of files, and watches. Contents go through /files.
import { posix } from 'node:path';
import type { MessageInitShape } from '@bufbuild/protobuf';
import { timestampFromMs } from '@bufbuild/protobuf/wkt';
import { Code, ConnectError, type HandlerContext, type ServiceImpl } from '@connectrpc/connect';
import { hasCode, unless } from '../../base/errors.js';
import type { DaemonClient, ResultOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import type { Services } from '../services.js';
import {
  type EntrySchema,
  EventType,
  Filesystem,
  FileType,
  type ReportSchema,
  type Watch,
} from './generated/filesystem_pb.js';
import { fileArgs, type Guest, guestOf, required, resolvePath } from './guest.js';
import { type ServerStream, serverStream } from './server-streams.js';
import type { Change, Watchers } from './watchers.js';

type Entry = MessageInitShape<typeof EntrySchema>;
type Report = MessageInitShape<typeof ReportSchema>;

const maxDepth = 2048;
/** A guest's files can have any time, and a timestamp only the years 1 to 9999. */
const [earliestMs, latestMs] = [Date.parse('0001-01-02'), Date.parse('9999-12-31')];
const ping: Report = { kind: { case: 'keepalive', value: {} } };

export function filesystemStreams({ daemon }: Services): ServerStream[] {
  const watchDir = serverStream(Filesystem.method.watchDir, {
    ping,
    async run(watch, { guest, signal, send }) {
      const changes = await openWatch(daemon, guest, watch, signal);
      await send({ kind: { case: 'start', value: {} } });
      for await (const value of changes) await send({ kind: { case: 'filesystem', value } });
      return undefined;
    },
  });
  return [watchDir];
}

export function filesystem(
  { daemon }: Services,
  watchers: Watchers,
): Omit<ServiceImpl<typeof Filesystem>, 'watchDir'> {
  const stat = async ({ path }: { path: string }, call: HandlerContext): Promise<{ entry: Entry }> => ({
    entry: toEntry(await daemon.call('fileInfo', fileArgs(guestOf(call), path), { signal: call.signal })),
  });

  return {
    stat,

    async makeDir({ path }, call) {
      const { made } = await daemon.call('makeDir', fileArgs(guestOf(call), required(path)), {
        signal: call.signal,
      });
      if (!made) throw new ConnectError(`The directory ${path} exists already.`, Code.AlreadyExists);
      return stat({ path }, call);
    },

    async move({ source, destination }, call) {
      const guest = guestOf(call);
      const args = { ...fileArgs(guest, required(source)), to: resolvePath(guest, required(destination)) };
      return { entry: toEntry(await daemon.call('moveFile', args, { signal: call.signal })) };
    },

    remove: async ({ path }, call) =>
      daemon.call('removeFile', fileArgs(guestOf(call), required(path)), { signal: call.signal }),

    async listDir({ path, depth }, call) {
      const args = { ...fileArgs(guestOf(call), path), depth: Math.min(depth || 1, maxDepth) };
      const entries = await daemon.call('listFiles', args, { signal: call.signal }).catch((error) => {
        throw hasCode(error, 'FILE_NOT_FOUND') && error.systemCode === 'ENOTDIR' ? noDirectory(path) : error;
      });
      return { entries: entries.map(toEntry) };
    },

    async createWatcher(watch, call) {
      const guest = guestOf(call);
      return { watcherId: await watchers.add(guest.id, (signal) => openWatch(daemon, guest, watch, signal)) };
    },

    getWatcherEvents: async ({ watcherId }, call) => ({
      events: await watchers.take(guestOf(call).id, watcherId, () => stat({ path: '/' }, call)),
    }),

    removeWatcher({ watcherId }, call) {
      watchers.remove(guestOf(call).id, watcherId);
      return {};
    },
  };
}

/** Resolves once the guest is watching. */
async function openWatch(
  daemon: DaemonClient,
  guest: Guest,
  { path, recursive, includeEntry }: Watch,
  signal: AbortSignal,
): Promise<AsyncIterable<Change>> {
  const args = fileArgs(guest, path);
  const root = await daemon.call('fileInfo', args, { signal });
  if (root.type !== 'dir') throw noDirectory(path);
  const events = await daemon.events('watchDir', { ...args, recursive }, { signal });
  return (async function* (): AsyncGenerator<Change, void> {
    for await (const { name, type } of events) {
      const isThere = type !== 'remove' && type !== 'rename';
      const entry =
        includeEntry && isThere
          ? await daemon
              .call('fileInfo', { ...args, path: `${root.path}/${name}` }, { signal })
              .catch(unless('FILE_NOT_FOUND'))
          : undefined;
      yield {
        name,
        type: EventType[type.toUpperCase() as Uppercase<typeof type>],
        entry: entry && toEntry(entry),
      };
    }
  })();
}

function noDirectory(path: string): ApiError {
  return new ApiError(400, `${path} is not a directory. Name one.`);
}

function toEntry({ type, size, modifiedTime, symlinkTarget, ...rest }: ResultOf<'fileInfo'>): Entry {
  return {
    ...rest,
    type: type === 'dir' ? FileType.DIRECTORY : FileType.FILE,
    size: BigInt(Math.min(size, Number.MAX_SAFE_INTEGER)),
    modifiedTime: timestampFromMs(Math.min(Math.max(Date.parse(modifiedTime), earliestMs), latestMs)),
    isSymlink: symlinkTarget !== undefined,
    // In E2B a target is absolute.
    symlinkTarget: symlinkTarget && posix.resolve('/', posix.dirname(rest.path), symlinkTarget),
  };
}
