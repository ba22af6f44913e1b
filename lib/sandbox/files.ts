import { posix } from 'node:path';
import {
  checkBoolean,
  checkChoice,
  checkInteger,
  checkOptions,
  checkText,
  outOfRange,
  wrongType,
} from '../base/arguments.js';
import { hasCode } from '../base/errors.js';
import type { AgentClient } from './agent/client.js';
import { checkFileData, chunksOf, discard, type FileData } from './agent/file-data.js';
import type { Reply } from './agent/protocol.js';
import {
  checkByteLimit,
  checkCallback,
  checkRequestOptions,
  optionalText,
  type RequestOptions,
} from './agent/settings.js';
import { collect, download, downloadList, upload } from './agent/transfers.js';
import { checkFileMetadata, type FileMetadata } from './file-metadata.js';
import { type FilesystemEvent, WatchHandle } from './watch.js';

export const FileType = { FILE: 'file', DIR: 'dir' } as const;
export type FileType = (typeof FileType)[keyof typeof FileType];

export interface WriteInfo {
  name: string;
  /** For a symbolic link, that of its target. All that is not a directory counts as a file. */
  type: FileType;
  /** Absolute. */
  path: string;
  /** Absent if the file has none. */
  metadata?: FileMetadata;
}

export interface EntryInfo extends WriteInfo {
  size: number;
  /** The permission bits, such as 0o644. */
  mode: number;
  /** As `ls -l` shows them, such as `-rw-r--r--`. */
  permissions: string;
  owner: string;
  group: string;
  modifiedTime: Date;
  symlinkTarget?: string;
}

export interface WriteEntry {
  path: string;
  data: FileData;
}

export interface FileOptions extends RequestOptions {
  /** Whose rights apply, who owns new files, and whose home `~` is. Default: the image's USER, with root's rights. */
  user?: string;
  /** In place of `user`: the same, with root's rights. */
  owner?: string;
}

export interface FileReadOptions extends FileOptions {
  format?: 'text' | 'bytes' | 'blob' | 'stream';
  /** Refuses a larger file, except as a stream. Default: 256 MiB. */
  maxReadBytes?: number;
}

export interface FileWriteOptions extends FileOptions {
  /** Replaces the metadata of each file. Default: none. */
  metadata?: Readonly<FileMetadata>;
}

export interface FileListOptions extends FileOptions {
  /** How many levels to list. Default: 1. */
  depth?: number;
}

export interface WatchOptions extends FileOptions {
  /** Also watches the directories below, and those that are made later. Default: false. */
  recursive?: boolean;
  /** Called once when the watch ends, with the cause unless that is `stop()`. */
  onExit?: (error?: Error) => unknown;
}

const maxPathBytes = 4095;

/** A sandbox's files. A relative path starts where commands do: in the image's WORKDIR, or else in `/`. */
export class Files {
  readonly #client: AgentClient;

  constructor(client: AgentClient) {
    this.#client = client;
  }

  /** Reads a regular file, as text by default. A stream holds little in memory, and must be read or cancelled. */
  read(path: string, options?: FileReadOptions & { format?: 'text' }): Promise<string>;
  read(path: string, options: FileReadOptions & { format: 'bytes' }): Promise<Uint8Array>;
  read(path: string, options: FileReadOptions & { format: 'blob' }): Promise<Blob>;
  read(path: string, options: FileReadOptions & { format: 'stream' }): Promise<ReadableStream<Uint8Array>>;
  async read(path: string, options: FileReadOptions = {}): Promise<unknown> {
    const { session, limits } = this.#client;
    const [fields, request] = checkTarget(path, options, ['format', 'maxReadBytes']);
    const format = checkChoice('format', options.format ?? 'text', ['text', 'bytes', 'blob', 'stream']);
    const maxBytes = checkByteLimit('maxReadBytes', options.maxReadBytes ?? limits.maxReadBytes);
    const replies = download(session, 'open', fields, request);
    if (format === 'stream') return toStream(replies);

    const excess = `${path} is larger than ${maxBytes} bytes. Raise maxReadBytes, or use format: 'stream'.`;
    const bytes = await collect(replies, maxBytes, excess);
    if (format === 'text') return Buffer.from(bytes.buffer).toString();
    return format === 'blob' ? new Blob([bytes]) : bytes;
  }

  /**
   * Writes one file or several, making their directories. An existing file is overwritten in place, so it
   * keeps its mode and links. If the write fails, it keeps its old contents.
   */
  write(path: string, data: FileData, options?: FileWriteOptions): Promise<WriteInfo>;
  write(files: readonly WriteEntry[], options?: FileWriteOptions): Promise<WriteInfo[]>;
  async write(
    target: string | readonly WriteEntry[],
    second?: FileData | FileWriteOptions,
    options?: FileWriteOptions,
  ): Promise<WriteInfo | WriteInfo[]> {
    if (Array.isArray(target)) return this.writeFiles(target, second as FileWriteOptions | undefined);
    const [info] = await this.writeFiles([{ path: target as string, data: second as FileData }], options);
    return info as WriteInfo;
  }

  /** Writes files in order, and stops at the first failure. */
  async writeFiles(files: readonly WriteEntry[], options: FileWriteOptions = {}): Promise<WriteInfo[]> {
    if (!Array.isArray(files)) throw wrongType('files', 'an array of { path, data }', files);
    const { session } = this.#client;
    const writes = files.map((file: WriteEntry) => {
      const { path, data } = checkOptions('Each file', file, ['path', 'data']);
      return [checkFileData('data', data), ...checkTarget(path, options, ['metadata'])] as const;
    });
    const metadata = checkFileMetadata(options.metadata);
    const needs = metadata && 'create.metadata';
    const written: WriteInfo[] = [];
    try {
      for (const [data, fields, request] of writes) {
        const reply = await upload(session, { ...fields, metadata }, chunksOf(data), { ...request, needs });
        written.push(toWriteInfo(reply, { ...metadata }));
      }
      return written;
    } finally {
      for (const [data] of writes.slice(written.length)) discard(data);
    }
  }

  /** Sorted by name, with each directory before its contents. Links to directories are not entered. */
  async list(path: string, options: FileListOptions = {}): Promise<EntryInfo[]> {
    const [fields, request] = checkTarget(path, options, ['depth']);
    const depth = checkInteger('depth', options.depth ?? 1, 1, Number.MAX_SAFE_INTEGER);
    return downloadList(this.#client.session, 'listFiles', { ...fields, depth }, request, toEntryInfo);
  }

  /** Makes a directory and its parents. Resolves to false if it was there already. */
  async makeDir(path: string, options: FileOptions = {}): Promise<boolean> {
    return (await this.#client.session.request('makeDir', ...checkTarget(path, options))).flag('made');
  }

  /** Moves a file or directory, also between file systems, making the new parents. It replaces a file. */
  async rename(oldPath: string, newPath: string, options: FileOptions = {}): Promise<EntryInfo> {
    const [fields, request] = checkTarget(oldPath, options);
    const to = checkPath('newPath', newPath);
    return toEntryInfo(await this.#client.session.request('rename', { ...fields, to }, request));
  }

  /** Removes a file, a link, or a directory with all that is in it. A missing path is no error. */
  async remove(path: string, options: FileOptions = {}): Promise<void> {
    await this.#client.session.request('remove', ...checkTarget(path, options));
  }

  /** A symbolic link exists even if its target does not. */
  async exists(path: string, options: FileOptions = {}): Promise<boolean> {
    try {
      await this.getInfo(path, options);
      return true;
    } catch (error) {
      // The same code without systemCode is about a file of the host's, such as the agent's socket.
      if (hasCode(error, 'FILE_NOT_FOUND') && 'systemCode' in (error as Error)) return false;
      throw error;
    }
  }

  /**
   * Reports what happens in a directory from the moment that this resolves, until `stop()` or the signal.
   * If `onEvent` returns a promise, the next event waits for that.
   */
  async watchDir(
    path: string,
    onEvent: (event: FilesystemEvent) => unknown,
    options: WatchOptions = {},
  ): Promise<WatchHandle> {
    const [target, request] = checkTarget(path, options, ['recursive', 'onExit']);
    if (typeof onEvent !== 'function') throw wrongType('onEvent', 'a function', onEvent);
    const fields = { ...target, recursive: checkBoolean('recursive', options.recursive ?? false) };
    const onExit = checkCallback('onExit', options.onExit);
    return WatchHandle.open(this.#client.session, fields, { ...request, onEvent, onExit });
  }

  async getInfo(path: string, options: FileOptions = {}): Promise<EntryInfo> {
    return toEntryInfo(await this.#client.session.request('info', ...checkTarget(path, options)));
  }
}

function checkPath(name: string, path: string): string {
  if (Buffer.byteLength(checkText(name, path)) <= maxPathBytes) return path;
  throw outOfRange(name, `at most ${maxPathBytes} bytes`, path);
}

function checkTarget<Options extends FileOptions>(
  path: string,
  options: Options,
  others: readonly (keyof Options & string)[] = [],
): [fields: object, request: RequestOptions] {
  const request = checkRequestOptions(options, [...others, 'user', 'owner']);
  const [user, owner] = [optionalText('user', options.user), optionalText('owner', options.owner)];
  if (user && owner) throw new TypeError('Give user or owner, but not both.');
  return [{ path: checkPath('path', path), user: user ?? owner, onlyOwns: owner !== undefined }, request];
}

/** It fetches the first part at once, so that a missing file fails the call and not the stream. */
async function toStream(replies: AsyncGenerator<Reply, void>): Promise<ReadableStream<Uint8Array>> {
  const first = await replies.next();
  const pass = (controller: ReadableStreamDefaultController<Uint8Array>, reply: Reply): void => {
    if (reply.body.length > 0) controller.enqueue(new Uint8Array(reply.body));
    if (reply.flag('end')) controller.close();
  };
  return new ReadableStream<Uint8Array>({
    start: (controller) => pass(controller, first.value as Reply),
    pull: async (controller) => pass(controller, (await replies.next()).value as Reply),
    cancel: async () => void (await replies.return()),
  });
}

function toWriteInfo(reply: Reply, metadata: FileMetadata): WriteInfo {
  const path = reply.path('path');
  const type = reply.flag('directory') ? FileType.DIR : FileType.FILE;
  return { name: posix.basename(path), type, path, ...(Object.keys(metadata).length > 0 && { metadata }) };
}

function toEntryInfo(reply: Reply): EntryInfo {
  const maxDateMs = 8.64e15;
  const info = toWriteInfo(reply, reply.has('metadata') ? reply.variables('metadata') : {});
  const mode = reply.integer('mode', 0, 0o7777);
  const isLink = reply.has('target');
  const kind = isLink ? 'l' : info.type === FileType.DIR ? 'd' : '-';
  return {
    ...info,
    size: reply.integer('size', 0, 2 ** 63),
    mode,
    permissions:
      kind + 'rwxrwxrwx'.replace(/./g, (letter, index) => (mode & (0o400 >> index) ? letter : '-')),
    owner: reply.text('owner'),
    group: reply.text('group'),
    modifiedTime: new Date(reply.integer('modifiedMs', -maxDateMs, maxDateMs)),
    ...(isLink && { symlinkTarget: reply.text('target') }),
  };
}
