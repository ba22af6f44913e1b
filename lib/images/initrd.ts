import { constants } from 'node:fs';
import type { KernelModule } from './kernel-module.js';

export interface InitrdEntry {
  name: string;
  /** With the bits for its type. */
  mode: number;
  data?: Buffer;
  device?: readonly [major: number, minor: number];
}

/** The agent loads the modules in the order of their names. */
export function guestInitrd(agent: Buffer, modules: readonly KernelModule[]): Buffer[] {
  const { S_IFCHR, S_IFDIR, S_IFREG } = constants;
  const digits = Math.max(2, String(modules.length).length);
  return cpioArchive([
    initEntry(agent),
    { name: 'dev', mode: S_IFDIR | 0o755 },
    { name: 'dev/console', mode: S_IFCHR | 0o600, device: [5, 1] },
    { name: 'modules', mode: S_IFDIR | 0o755 },
    ...modules.map(({ name, elf }, index) => ({
      name: `modules/${String(index).padStart(digits, '0')}-${name}.ko`,
      mode: S_IFREG | 0o644,
      data: elf,
    })),
  ]);
}

export function initEntry(program: Buffer): InitrdEntry {
  return { name: 'init', mode: constants.S_IFREG | 0o755, data: program };
}

/** The "newc" format. The cpio tool would need privilege for the console's device node. */
export function cpioArchive(entries: readonly InitrdEntry[]): Buffer[] {
  return [...entries, { name: 'TRAILER!!!', mode: 0 }].flatMap((entry: InitrdEntry, index) => {
    const { name, mode, data = Buffer.alloc(0), device = [0, 0] } = entry;
    const [inode, uid, gid, links, mtime, checksum] = [index + 1, 0, 0, 1, 0, 0];
    const nameBytes = Buffer.byteLength(name) + 1;
    const fields = [inode, mode, uid, gid, links, mtime, data.length, 0, 0, ...device, nameBytes, checksum];
    const header = Buffer.from(
      `070701${fields.map((field) => field.toString(16).padStart(8, '0')).join('')}${name}\0`,
    );
    return [header, padding(header), data, padding(data)];
  });
}

function padding({ length }: Buffer): Buffer {
  return Buffer.alloc(-length & 3);
}
