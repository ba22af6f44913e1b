// Where a Firecracker has its guest's memory and root, and what its page tables say of them.
import { open, readFile } from 'node:fs/promises';
import { pageBytes } from '../guest.js';

export interface Mapping {
  address: number;
  pages: number;
}

const entryBytes = 8;
/** In the last byte of an entry of /proc/PID/pagemap. */
const [present, ofFile, exclusive] = [0x80, 0x20, 0x01];

/** Of the files in the store, memory is the only one that is mapped privately, and the root the only other. */
export async function findMappings(
  pid: number,
  storeDir: string,
  memoryMiB: number,
): Promise<{ memory: Mapping; image: Mapping }> {
  const lines = (await readFile(`/proc/${pid}/maps`, 'utf8')).split('\n');
  const find = (access: string): Mapping => {
    const line = lines.find((each) => each.includes(` ${access} `) && each.includes(storeDir));
    if (!line) throw new Error(`Firecracker has no ${access} mapping of a file in ${storeDir}.`);
    const [start = 0, end = 0, , offset = 0] = line
      .replace('-', ' ')
      .split(' ')
      .map((field) => Number.parseInt(field, 16));
    return { address: start - offset, pages: (end - start + offset) / pageBytes };
  };
  // The balloon splits the mapping of memory, so its length says nothing.
  return { memory: { ...find('rw-p'), pages: (memoryMiB * 2 ** 20) / pageBytes }, image: find('r--s') };
}

export function pageIn({ address, pages }: Mapping, at: number): number | undefined {
  const page = Math.floor((at - address) / pageBytes);
  return page >= 0 && page < pages ? page : undefined;
}

/** The pages that are mapped, and those of them that are the process's own copies. */
export async function readPageTable(
  pid: number,
  { address, pages }: Mapping,
): Promise<{ mapped: number[]; copied: number[] }> {
  await using file = await open(`/proc/${pid}/pagemap`);
  const entries = Buffer.alloc(pages * entryBytes);
  const { bytesRead } = await file.read(entries, 0, entries.length, (address / pageBytes) * entryBytes);
  if (bytesRead < entries.length) throw new Error(`The page table of process ${pid} was cut short.`);
  const [mapped, copied]: [number[], number[]] = [[], []];
  for (let page = 0; page < pages; page++) {
    const flags = entries[(page + 1) * entryBytes - 1] as number;
    if (flags & present) mapped.push(page);
    if ((flags & (present | ofFile | exclusive)) === (present | exclusive)) copied.push(page);
  }
  return { mapped, copied };
}
