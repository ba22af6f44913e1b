import { pageBytes } from '../memory/options.js';

/** The size of the image that holds a disk, which may end inside a page. */
export function imageBytesFor(diskBytes: number): number {
  return Math.max(1, Math.ceil(diskBytes / pageBytes)) * pageBytes;
}
