// Files, images and checks that the memory tests share. Whatever they make ends with the running test.
import { execFileSync } from 'node:child_process';
import { closeSync, ftruncateSync, openSync, readSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, onTestFinished } from 'vitest';
import { MemoryImage } from 'vmfork/memory';
import { fillPattern } from 'vmfork/testing';
import { page, scratchDir } from '../contract/steps.js';
import { holdDrains } from './hold.js';

export { eventually, mib, page, scratchDir } from '../contract/steps.js';
export { descriptors } from './open-files.js';

/** Pages of one seed's pattern. Seed 0 writes zeros, which is not the same as leaving a hole. */
export type Write = [firstPage: number, pages: number, seed: number];

export const newPath = (name = 'file') => join(scratchDir(), name);

export function closing<Resource extends { close(): Promise<void> }>(resource: Resource): Resource {
  onTestFinished(() => resource.close());
  return resource;
}

export function pattern([first, pages, seed]: Write): Buffer {
  const bytes = Buffer.alloc(pages * page);
  fillPattern(bytes, first * page, seed);
  return bytes;
}

/** A sparse file, as Firecracker writes for a Diff. */
export function memoryFile(pages: number, ...writes: Write[]): string {
  const path = newPath('memory');
  const fd = openSync(path, 'w');
  ftruncateSync(fd, pages * page);
  for (const write of writes) writeSync(fd, pattern(write), 0, write[1] * page, write[0] * page);
  closeSync(fd);
  return path;
}

export function modelOf(pages: number, ...writes: Write[]): Buffer {
  const bytes = Buffer.alloc(pages * page);
  for (const write of writes) pattern(write).copy(bytes, write[0] * page);
  return bytes;
}

export async function open(...paths: string[]): Promise<MemoryImage> {
  return closing(await MemoryImage.open(paths));
}

/** A file in vmfork's own format that holds all of `image`. */
export async function layerOf(image: MemoryImage): Promise<string> {
  const path = newPath('layer');
  await using zeros = MemoryImage.zeros(image.size);
  await using copy = zeros.overlay(image, { path });
  await copy.waitUntilDrained();
  return path;
}

export function flipByte(path: string, position: number): void {
  const byte = Buffer.alloc(1);
  const fd = openSync(path, 'r+');
  readSync(fd, byte, 0, 1, position);
  writeSync(fd, Buffer.of(~byte[0]), 0, 1, position);
  closeSync(fd);
}

/** Names the pages that differ, since a diff of the bytes would take minutes to print. */
export function expectBytes(actual: Uint8Array, expected: Buffer): void {
  expect(actual.length).toBe(expected.length);
  const wrongPages = [];
  for (let at = 0; at < expected.length && wrongPages.length < 20; at += page) {
    if (!expected.subarray(at, at + page).equals(actual.subarray(at, at + page))) wrongPages.push(at / page);
  }
  expect(wrongPages).toEqual([]);
}

export async function expectImage(image: MemoryImage, expected: Buffer): Promise<void> {
  expectBytes(await image.read(0, image.size), expected);
}

export async function expectCode(promise: Promise<unknown>, code: string, message = /./): Promise<void> {
  await expect(promise).rejects.toMatchObject({
    name: 'VmforkError',
    code,
    message: expect.stringMatching(message),
  });
}

export async function isPending(promise: Promise<unknown>): Promise<boolean> {
  const settled = promise.then(
    () => false,
    () => false,
  );
  return Promise.race([settled, nextTurn(true)]);
}

export async function heldDrains() {
  const hold = await holdDrains();
  onTestFinished(hold.release);
  return hold;
}

/** Makes this process's writes fail beyond that size, as on a full disk, but without privilege. */
export function limitFileSize(bytes: number): () => void {
  const prlimit = (...args: string[]) =>
    execFileSync('prlimit', ['--pid', String(process.pid), ...args], { encoding: 'utf8' }).trim();
  const before = prlimit('--fsize', '--output=SOFT', '--noheadings');
  const lift = () => void prlimit(`--fsize=${before}:`);
  onTestFinished(lift);
  prlimit(`--fsize=${bytes}:`);
  return lift;
}
