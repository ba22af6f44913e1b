// Runs on a small file system, and opens a new store there with less and less room.
import { appendFileSync, rmSync, statfsSync } from 'node:fs';
import { join } from 'node:path';
import { openStore } from './states.js';

const [small] = process.argv.slice(2);
const dir = join(small, 'store');
const take = (bytes) => appendFileSync(join(small, 'filler'), Buffer.alloc(bytes, 1));
const { bavail, bsize } = statfsSync(small);

// A store's reserve takes 1 MiB of this.
take(bavail * bsize - 1248 * 1024);
const outcomes = new Set();
for (let failures = 0; failures < 3; ) {
  try {
    await (await openStore(dir)).close();
    outcomes.add('opened');
  } catch (error) {
    outcomes.add(error.code);
    failures++;
  }
  rmSync(dir, { recursive: true, force: true });
  take(12 * 1024);
}
console.log([...outcomes].join());
