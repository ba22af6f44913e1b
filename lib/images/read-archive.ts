import { applyChange } from './changes.js';
import { findCompression, readDecompressed, wholeFile } from './compression.js';
import { DataFile } from './data-file.js';
import { readTar, type TarReading } from './read-tar.js';
import type { TarEntry } from './tar.js';
import { type Content, Tree } from './tree.js';

/** Lists a tar file as a tree. The files of an uncompressed one stay where they are. */
export async function readArchive(path: string, reading: TarReading): Promise<Tree> {
  const file = { ...(await wholeFile(path)), label: reading.label };
  const plainPath = (await findCompression(file)) ? undefined : path;
  return readDecompressed(file, reading.workspace.signal, (plain) => unpackStream(plain, reading, plainPath));
}

/** `plainPath` names a file that has the stream's bytes, which then need no copy. */
export async function unpackStream(
  plain: AsyncIterable<Buffer>,
  reading: TarReading,
  plainPath?: string,
): Promise<Tree> {
  const { workspace } = reading;
  await using copies = await DataFile.create(workspace.newPath(), 0, workspace.signal);
  const keep = ({ offset, size, body }: TarEntry): Content | Promise<Content> =>
    plainPath === undefined || offset === undefined
      ? copies.append(body)
      : { source: plainPath, offset, size };
  const tree = new Tree();
  for await (const change of readTar(plain, { ...reading, isLayer: false, keep })) applyChange(tree, change);
  await copies.finish();
  return tree;
}
