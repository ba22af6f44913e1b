import { statfsSync } from 'node:fs';
import { pageBytes } from '../../../memory/options.js';

/** btrfs, ZFS and bcachefs, as statfs names them. */
const copyingFileSystems = [0x9123683e, 0x2fc12fc1, 0xca451a4e];

/**
 * SQLite maps its WAL's index, and secures room for it by writing one byte of each page. That falls short where
 * blocks are smaller than a page or are copied on write, and a full disk then gives SIGBUS instead of an error.
 */
export function indexCanLackRoom(dir: string): boolean {
  const { type, bsize } = statfsSync(dir);
  return bsize < pageBytes || copyingFileSystems.includes(type);
}
