// Builds saved states without a VM. Plain JavaScript, because child processes use it too.
import { createHash, randomUUID } from 'node:crypto';
import {
  closeSync,
  ftruncateSync,
  openSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeSync,
} from 'node:fs';
import { join } from 'node:path';
import { MemoryImage } from 'vmfork/memory';
import { newId } from '#lib/base/ids.js';
import { DiskImage, describeLinkedDrive, SavedState, SharedFile, Store } from '#lib/store/index.js';

export const page = 4096;
export const origin = { firecracker: '1.16.1', cpu: 'TestVendor family 1 model 2', kernel: '6.1.0-1' };

export const openStore = (dir, options = {}) => Store.open({ dir, origin, ...options });

/** Gives integers below `bound`. */
export function seeded(seed) {
  let state = seed;
  return (bound) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * bound);
  };
}

/** Writes for `count` pages, as [page number, the byte that fills it]. */
export const fill = (first, count, byte, step = 1) =>
  Array.from({ length: count }, (_, index) => [first + index * step, byte]);

export function applyWrites(bytes, writes) {
  const result = Buffer.from(bytes);
  for (const [number, byte] of writes) result.fill(byte, number * page, (number + 1) * page);
  return result;
}

export const bytesOf = (pages, ...writes) => applyWrites(Buffer.alloc(pages * page), writes.flat());

/** A file with holes where nothing is written, as Firecracker's Diff files are. */
export function writeSparse(path, pages, writes) {
  const descriptor = openSync(path, 'w');
  try {
    ftruncateSync(descriptor, pages * page);
    for (const [number, byte] of writes)
      writeSync(descriptor, Buffer.alloc(page, byte), 0, page, number * page);
  } finally {
    closeSync(descriptor);
  }
  return path;
}

/** Text followed by its CRC-64, computed bit by bit, unlike the library's. */
export function vmstateOf(text) {
  const body = Buffer.from(text.padEnd(16));
  let crc = 0n;
  for (const byte of body) {
    crc ^= BigInt(byte);
    for (let bit = 0; bit < 8; bit++) crc = crc & 1n ? (crc >> 1n) ^ 0x95ac9329ac4bc9b5n : crc >> 1n;
  }
  const trailer = Buffer.alloc(8);
  trailer.writeBigUInt64LE(crc);
  return Buffer.concat([body, trailer]);
}

export function newDisk(store, pages, writes) {
  return new SharedFile(writeSparse(join(store.scratchDir, randomUUID()), pages, writes));
}

async function overlaid(store, below, writes) {
  const path = writeSparse(join(store.scratchDir, randomUUID()), below.size / page, writes);
  const top = await MemoryImage.open([path]);
  const image = below.overlay(top, { dir: store.scratchDir });
  try {
    await image.waitUntilDrained();
    return image;
  } finally {
    await Promise.all([top.close(), below.close()]);
    rmSync(path);
  }
}

/**
 * What a capture gives: `parent` is a snapshot, or a number of zero pages. It inherits the parent's plain files.
 * With `diskWrites` it has a writable drive, `data`, of the size of its memory.
 */
export async function capture(store, parent, writes, { files = {}, linked = {}, diskWrites } = {}) {
  const isRoot = typeof parent === 'number';
  const below = isRoot ? MemoryImage.zeros(parent * page) : parent.state.memory.clone();
  const memory = await overlaid(store, below, writes);
  const disks = {};
  if (diskWrites) {
    const old = isRoot ? undefined : await parent.state.disks.data?.layers();
    const layers = await overlaid(store, old?.clone() ?? MemoryImage.zeros(memory.size), diskWrites);
    disks.data = DiskImage.ofLayers(memory.size, layers);
    await layers.close();
  }
  const inherited = Object.entries(isRoot ? {} : parent.state.files).filter(([name]) => !(name in files));
  const id = newId('snap');
  const state = new SavedState({
    id,
    memory,
    vmstate: vmstateOf(id),
    machine: { vcpus: 1 },
    origin,
    disks,
    files: { ...Object.fromEntries(inherited), ...files },
    linked: Object.fromEntries(
      await Promise.all(
        Object.entries(linked).map(async ([name, path]) => [name, await describeLinkedDrive(path)]),
      ),
    ),
  });
  const snapshot = store.snapshotOf(state);
  await Promise.all(
    [state, memory, ...Object.values({ ...files, ...disks })].map((handle) => handle.close()),
  );
  return snapshot;
}

export async function keep(store, name, parent, writes, drives) {
  return (await capture(store, parent, writes, drives)).keep({ name });
}

export const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');

/** What a restore would get. */
export async function contentOf(store, reference) {
  const state = await store.load(reference);
  try {
    const disks = {};
    for (const [name, { path }] of Object.entries(state.files)) disks[name] = sha256(readFileSync(path));
    for (const [name, disk] of Object.entries(state.disks))
      disks[name] = sha256(await (await disk.layers()).read(0, disk.size));
    return { memory: sha256(await state.memory.read(0, state.memory.size)), disks };
  } finally {
    await state.close();
  }
}

export const memoryOf = async (store, reference) => (await contentOf(store, reference)).memory;

export const keptFiles = (dir) =>
  ['layers', 'disks'].flatMap((kind) => readdirSync(join(dir, kind)).map((name) => `${kind}/${name}`)).sort();

export const keptBytes = (dir) =>
  keptFiles(dir).reduce((total, name) => total + statSync(join(dir, name)).blocks * 512, 0);
