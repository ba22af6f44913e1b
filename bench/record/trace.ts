import { pageBytes } from '../guest.js';

export const kinds = ['read', 'write', 'image', 'disk-read', 'disk-write'] as const;
export type Kind = (typeof kinds)[number];

/** In pages of 4 KiB. */
export type Touch = [kind: Kind, start: number, count: number];

/** A file in bench/traces. */
export interface Trace {
  name: string;
  description: string;
  guest: string;
  memoryMiB: number;
  touches: Touch[];
}

/** Keeps the first read and the first write of each page, and every request to the disk. */
export class TouchList {
  readonly touches: Touch[] = [];
  readonly touched = new Set<number>();
  readonly written = new Set<number>();
  readonly image = new Set<number>();

  addMemory(page: number, isWrite: boolean): void {
    if ((isWrite ? this.written : this.touched).has(page)) return;
    this.touched.add(page);
    if (isWrite) this.written.add(page);
    this.#extend(isWrite ? 'write' : 'read', page);
  }

  addImage(page: number): void {
    if (this.image.has(page)) return;
    this.image.add(page);
    this.#extend('image', page);
  }

  addRequest(offset: number, bytes: number, isWrite: boolean): void {
    const start = Math.floor(offset / pageBytes);
    const end = Math.ceil((offset + bytes) / pageBytes);
    this.touches.push([isWrite ? 'disk-write' : 'disk-read', start, end - start]);
  }

  #extend(kind: Kind, page: number): void {
    const last = this.touches.at(-1);
    if (last?.[0] === kind && last[1] + last[2] === page) last[2]++;
    else this.touches.push([kind, page, 1]);
  }
}

export function countPages(touches: readonly Touch[], kind: Kind): number {
  return touches.reduce((sum, [each, , count]) => (each === kind ? sum + count : sum), 0);
}
