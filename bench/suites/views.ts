import { randomBytes } from 'node:crypto';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { type MapOptions, MemoryImage } from 'vmfork/memory';
import { mib, pageBytes } from '../guest.js';
import { effort, type Suite, scratch } from '../lab.js';
import type { Row } from '../results.js';
import { sample, times } from '../sampling.js';

interface Memory extends AsyncDisposable {
  bytes: Uint8Array;
}

/** What a page costs without a VM: this process touches a view of an image. */
export const viewSuite: Suite = async (lab) => {
  const size = (lab.quick ? 16 : 256) * mib;
  await using dir = await scratch(lab.dir);
  await using image = await randomImage(dir.path, size);
  const view = (options: MapOptions) => (): Promise<Memory> => image.map({ replay: false, ...options });
  const memories: Record<string, () => Promise<Memory>> = {
    "the kernel's floor (fresh memory)": async () => ({
      bytes: new Uint8Array(size),
      [Symbol.asyncDispose]: async () => {},
    }),
    mapped: view({ mode: 'mapped' }),
    lazy: view({ mode: 'lazy' }),
    ...Object.fromEntries(
      [4, 16, 64, 256, 1024].map((kib) => [
        `lazy, ${kib} KiB fills`,
        view({ mode: 'lazy', fillBytes: kib * 1024 }),
      ]),
    ),
  };
  const pages = size / pageBytes;
  const every = times(pages, (page) => page);
  const orders = {
    read: every,
    write: every,
    random: times(Math.round(pages / 50), (i) => scramble(i) % pages),
    sparse: every.filter((page) => page % 64 === 0),
  };

  const rows: Row[] = [];
  for (const [memory, make] of Object.entries(memories)) {
    for (const [access, order] of Object.entries(orders)) {
      const figures = await sample(effort(lab, 3), async () => {
        await using made = await make();
        return { usPerPage: (1000 * touch(made.bytes, order, access === 'write')) / order.length };
      });
      rows.push({ labels: { memory, access }, figures });
    }
  }
  return { tables: [{ title: `First touches without a VM, over ${size / mib} MiB`, rows }], targets: [] };
};

function scramble(value: number): number {
  const mixed = Math.imul(value + 1, 0x9e3779b1);
  return Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b) >>> 8;
}

function touch(bytes: Uint8Array, pages: readonly number[], write: boolean): number {
  const start = performance.now();
  // Atomics cannot be optimised away.
  for (const page of pages)
    write ? Atomics.store(bytes, page * pageBytes, 1) : Atomics.load(bytes, page * pageBytes);
  return performance.now() - start;
}

async function randomImage(dir: string, size: number): Promise<MemoryImage> {
  const path = join(dir, 'memory');
  const file = await open(path, 'w');
  for (let done = 0; done < size; done += mib) await file.write(randomBytes(mib));
  await file.close();
  await using plain = await MemoryImage.open([path]);
  await using zeros = MemoryImage.zeros(size);
  const image = zeros.overlay(plain, { dir });
  await image.waitUntilDrained();
  return image;
}
