import { applyChange } from './changes.js';
import { findCompression, readDecompressed, wholeFile } from './compression.js';
import { DataFile } from './data-file.js';
import { readTar, type TarReading } from './read-tar.js';
import type { TarEntry } from './tar.js';
import { type Content, Tree } from './tree.js';

/** Starts a stream, which `read` takes up at once: Node discards what a tool that has ended left unread. */
type StreamSource = (read: (plain: AsyncIterable<Buffer>) => Promise<void>) => Promise<void>;

/** Lists a tar file as a tree. The files of an uncompressed one stay where they are. */
export async function readArchive(path: string, reading: TarReading): Promise<Tree> {
  const file = { ...(await wholeFile(path)), label: reading.label };
  const plainPath = (await findCompression(file)) ? undefined : path;
  return unpackStream((read) => readDecompressed(file, reading.workspace.signal, read), reading, plainPath);
}

/** `plainPath` names a file that has the stream's bytes, which then need no copy. */
export async function unpackStream(
  source: StreamSource,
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
  await source(async (plain) => {
    for await (const change of readTar(plain, { ...reading, isLayer: false, keep }))
      applyChange(tree, change);
  });
  await copies.finish();
  return tree;
}
