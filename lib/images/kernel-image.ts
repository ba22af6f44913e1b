import { setImmediate } from 'node:timers/promises';
import { VmforkError } from '../base/errors.js';
import { compressionOf, type Input, readStart, readWhole } from './compression.js';

export interface KernelImage {
  /** Uncompressed, as Firecracker loads it. */
  elf: Buffer;
  /** As `uname -r` prints it. */
  release: string;
}

/** Offsets in a bzImage, from the x86 boot protocol. */
const setupHeader = { sectors: 0x1f1, magic: 0x202, payloadOffset: 0x248, payloadLength: 0x24c, end: 0x250 };
const sectorBytes = 512;
const searchSliceBytes = 2 ** 20;
const elfMachineOffset = 18;
const elfMachineX86_64 = 62;

export function isElf(bytes: Buffer): boolean {
  return bytes.length >= 64 && bytes.toString('latin1', 0, 4) === '\x7fELF';
}

/** As indexOf, in slices: one search through a whole kernel would hold up the event loop. */
export async function findText(elf: Buffer, text: string, from = 0): Promise<number> {
  for (let start = from; start < elf.length; start += searchSliceBytes) {
    const offset = elf.subarray(start, start + searchSliceBytes + text.length).indexOf(text);
    await setImmediate();
    if (offset !== -1) return start + offset;
  }
  return -1;
}

/** Reads a vmlinux, or the one inside a vmlinuz. */
export async function readKernelImage(file: Input, signal: AbortSignal | undefined): Promise<KernelImage> {
  const head = await readStart(file, setupHeader.end);
  const isBzImage =
    head.length === setupHeader.end && head.toString('latin1', setupHeader.magic).startsWith('HdrS');
  if (!isBzImage && !isElf(head) && !compressionOf(head)) throw notAKernel(file);
  const elf = await readWhole(isBzImage ? await payloadOf(file, head) : file, signal);
  const release = isElf(elf) ? await releaseOf(elf) : undefined;
  if (!release) throw notAKernel(file);
  if (elf.readUInt16LE(elfMachineOffset) !== elfMachineX86_64) {
    throw new VmforkError(
      'UNSUPPORTED_PLATFORM',
      `${file.label} is for another processor. Use an x86-64 kernel.`,
    );
  }
  if (endOfSectionTable(elf) > elf.length) {
    throw new VmforkError('INVALID_FILE', `${file.label} is cut short. Get a new copy of it.`);
  }
  return { elf, release };
}

/** The linker puts that table last. */
function endOfSectionTable(elf: Buffer): number {
  const [offset, entryBytes, count] = [
    elf.readBigUInt64LE(0x28),
    elf.readUInt16LE(0x3a),
    elf.readUInt16LE(0x3c),
  ];
  return Number(offset) + entryBytes * count;
}

async function payloadOf(file: Input, head: Buffer): Promise<Input> {
  const setupSectors = head.readUInt8(setupHeader.sectors) || 4;
  const start = (setupSectors + 1) * sectorBytes + head.readUInt32LE(setupHeader.payloadOffset);
  const length = head.readUInt32LE(setupHeader.payloadLength);
  const payload = { ...file, offset: file.offset + start, size: Math.min(length, file.size - start) };
  const compression = payload.size > 8 ? compressionOf(await readStart(payload, 8)) : undefined;
  if (!compression) {
    const message = `${file.label} is not compressed with gzip, bzip2, xz, lz4 or zstd. Pass its vmlinux instead.`;
    throw new VmforkError('INVALID_FILE', message);
  }
  // The kernel's build appends the plain size, which only gzip's format has a place for.
  return { ...payload, size: Math.min(payload.size, length - (compression.program === 'gzip' ? 0 : 4)) };
}

async function releaseOf(elf: Buffer): Promise<string | undefined> {
  const banner = 'Linux version ';
  for (let at = await findText(elf, banner); at !== -1; at = await findText(elf, banner, at + 1)) {
    const release = /^(\d[\w.+~-]*) /.exec(elf.toString('latin1', at + banner.length, at + 100))?.[1];
    if (release) return release;
  }
  return undefined;
}

function notAKernel({ label }: Input): VmforkError {
  const message = `${label} is not a Linux kernel. Name a vmlinux, a vmlinuz or a Debian kernel package.`;
  return new VmforkError('INVALID_FILE', message);
}
