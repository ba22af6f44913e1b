// A converted layer's list of changes, from which later builds know it without reading its tar again.
// It is gzipped lines of JSON: the file system's id and size, and then arrays of changes.
import { createReadStream, createWriteStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import { createGunzip, createGzip } from 'node:zlib';
import type { Change } from './changes.js';
import type { FileSystem } from './ext4-writer.js';

export interface LayerContents extends FileSystem {
  changes: readonly Change[];
}

const changesPerLine = 100;
const chunkSize = 2 ** 18;

export async function writeIndex(path: string, { id, bytes, changes }: LayerContents): Promise<void> {
  function* lines(): Generator<string> {
    yield `${JSON.stringify({ id, bytes })}\n`;
    for (let at = 0; at < changes.length; at += changesPerLine) {
      const some = changes.slice(at, at + changesPerLine);
      yield `${JSON.stringify(some, (key, value) => (key === 'source' ? 0 : value))}\n`;
    }
  }
  await pipeline(lines(), createGzip({ level: 1 }), createWriteStream(path, { flags: 'wx' }));
}

/** Gives nothing if the index is damaged, or the file system has another size. */
export async function readIndex(path: string, fileSystem: string): Promise<LayerContents | undefined> {
  let header: Omit<FileSystem, 'path'> | undefined;
  const changes: Change[] = [];
  async function read(text: AsyncIterable<string>): Promise<void> {
    let rest = '';
    for await (const chunk of text) {
      const lines = chunk.split('\n');
      lines[0] = rest + lines[0];
      rest = lines.pop() as string;
      for (const line of lines) {
        if (header) changes.push(...JSON.parse(line).map((change: Change) => locatedIn(fileSystem, change)));
        else header = JSON.parse(line);
      }
    }
  }
  try {
    await pipeline(createReadStream(path), createGunzip({ chunkSize }).setEncoding('utf8'), read);
  } catch (error) {
    // Damage upsets the parser or gzip's checksum, whichever it meets first.
    if ((error as NodeJS.ErrnoException).syscall) throw error;
    return undefined;
  }
  return header?.bytes === (await stat(fileSystem)).size
    ? { ...header, path: fileSystem, changes }
    : undefined;
}

function locatedIn(fileSystem: string, change: Change): Change {
  if (change.kind === 'node' && change.node.type === 'file') change.node.source = fileSystem;
  return change;
}
