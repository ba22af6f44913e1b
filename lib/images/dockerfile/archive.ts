// What ADD unpacks. The contents decide, not the name.
import { hasCode } from '../../base/errors.js';
import { ByteReader } from '../byte-reader.js';
import type { Change } from '../changes.js';
import { findCompression, type Input, readDecompressed } from '../compression.js';
import { DataFile } from '../data-file.js';
import { readTar } from '../read-tar.js';
import type { Budget, Workspace } from '../workspace.js';

const headerBytes = 512;

/** Docker copies any file as it is whose first header it cannot read, and it does not know lz4. */
export async function isArchive(file: Input, signal: AbortSignal | undefined): Promise<boolean> {
  if ((await findCompression(file))?.program === 'lz4') return false;
  let header: Buffer = Buffer.alloc(0);
  // Only a reader's failure stops the decompressor early.
  const enough = new Error('The header has been read.');
  await readDecompressed(file, signal, async (plain) => {
    header = await new ByteReader(plain).readUpTo(headerBytes);
    throw enough;
  }).catch((error: unknown) => {
    if (error !== enough && !hasCode(error, 'INVALID_FILE')) throw error;
  });
  // The checksum counts its own eight bytes as spaces.
  const sum = header.reduce((total, byte, at) => total + (at >= 148 && at < 156 ? 32 : byte), 0);
  return header.length === headerBytes && Number.parseInt(header.toString('latin1', 148, 156), 8) === sum;
}

/** Lists its entries, whose bytes go to a new file at `path`. */
export async function unpack(
  file: Input,
  path: string,
  budget: Budget,
  workspace: Workspace,
): Promise<Change[]> {
  await using copies = await DataFile.create(path, 0, workspace.signal);
  const entries: Change[] = [];
  await readDecompressed(file, workspace.signal, async (plain) => {
    const reading = { workspace, budget, label: file.label, isLayer: false };
    for await (const entry of readTar(plain, { ...reading, keep: ({ body }) => copies.append(body) }))
      entries.push(entry);
  });
  await copies.finish();
  return entries;
}
