import { VmforkError } from '../base/errors.js';
import { type Input, readWhole } from './compression.js';
import { isElf } from './kernel-image.js';

export interface KernelModule {
  name: string;
  /** Uncompressed, since not every kernel can decompress modules. */
  elf: Buffer;
  /** Of the kernel that it was built for. */
  release: string;
  dependencies: string[];
}

/** The kernel treats dashes and underscores in module names alike. */
export function moduleName(fileName: string): string {
  return fileName.replace(/\.ko(\.\w+)?$/, '').replaceAll('-', '_');
}

/** Reads dependencies from the module itself: a package has no modules.dep until it is installed. */
export async function readModule(
  name: string,
  file: Input,
  signal: AbortSignal | undefined,
): Promise<KernelModule> {
  const elf = await readWhole(file, signal);
  const fields = modinfoOf(elf)?.split('\0');
  if (!fields)
    throw new VmforkError('INVALID_FILE', `${file.label} is damaged. Get a new copy of the kernel.`);
  const field = (key: string): string => fields.find((text) => text.startsWith(key))?.slice(key.length) ?? '';
  const dependencies = field('depends=').split(',').filter(Boolean).map(moduleName);
  return { name, elf, release: field('vermagic=').split(' ')[0] ?? '', dependencies };
}

/** The .modinfo section of a 64-bit ELF. */
function modinfoOf(elf: Buffer): string | undefined {
  if (!isElf(elf)) return undefined;
  const headerBytes = 64;
  const table = Number(elf.readBigUInt64LE(0x28));
  const count = elf.readUInt16LE(0x3c);
  const namesIndex = elf.readUInt16LE(0x3e);
  if (namesIndex >= count || table + count * headerBytes > elf.length) return undefined;

  const contents = (index: number): Buffer => {
    const offset = Number(elf.readBigUInt64LE(table + index * headerBytes + 0x18));
    return elf.subarray(offset, offset + Number(elf.readBigUInt64LE(table + index * headerBytes + 0x20)));
  };
  const names = contents(namesIndex).toString('latin1');
  for (let index = 0; index < count; index++) {
    const nameOffset = elf.readUInt32LE(table + index * headerBytes);
    if (names.startsWith('.modinfo\0', nameOffset)) return contents(index).toString('latin1');
  }
  return undefined;
}
