// Firecracker reads a plain drive itself, so a process checks the whole file before it first uses it, and again
// after any write to it.
import { statSync } from 'node:fs';
import { VmforkError } from '../../base/errors.js';
import { cancellable, native } from '../../base/native.js';
import { Reference } from '../../base/reference.js';
import { abortable, optional } from '../../base/waiting.js';
import type { SharedFile } from './shared-file.js';

const maxRemembered = 4096;
const known = new Map<string, number>();
/** Each caller holds a reference, and the reading stops with the last. */
const reading = new Map<string, Reference<Promise<number>>>();

export function readChecksum(path: string, signal: AbortSignal | undefined): Promise<number> {
  return cancellable(signal, (cancellation) => native().checksumFile(path, cancellation));
}

/** Of the file as it is now. LAYER_DAMAGED if it was stored with another. */
export async function checksumOf(file: SharedFile, signal: AbortSignal | undefined): Promise<number> {
  if (file.source) await file.fetch(signal);
  const { dev, ino, size, mtimeNs } = statSync(file.path, { bigint: true });
  const key = `${file.id}:${dev}:${ino}:${size}:${mtimeNs}`;
  await using shared = known.has(key) ? undefined : (reading.get(key)?.tryClone() ?? startReading(key, file));
  const checksum = shared ? await abortable(shared.value, signal) : (known.get(key) as number);
  if (file.checksum === undefined || file.checksum === checksum) return checksum;
  const message = `The drive in the store's file disks/${file.id} fails its checksum. Restore it from a copy.`;
  throw new VmforkError('LAYER_DAMAGED', message);
}

export async function checkFiles(
  files: Readonly<Record<string, SharedFile>>,
  signal: AbortSignal | undefined,
): Promise<void> {
  await Promise.all(
    Object.values(files).map(
      (file) => file.checksum === undefined || file.source || checksumOf(file, signal),
    ),
  );
}

function startReading(key: string, file: SharedFile): Reference<Promise<number>> {
  const [held, unwanted] = [file.clone(), new AbortController()];
  const work = readChecksum(held.path, unwanted.signal).then((checksum) => {
    if (known.size >= maxRemembered) known.clear();
    known.set(key, checksum);
    return checksum;
  });
  const reference = Reference.to('checksum', optional(work), () => {
    reading.delete(key);
    unwanted.abort();
    return held.close();
  });
  reading.set(key, reference);
  return reference;
}
